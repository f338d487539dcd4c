# shellcheck shell=sh
# Runs inside the code interpreter's image, after image.sh.

# The libraries' own test suites are a third of their size.
for library in matplotlib mpl_toolkits numpy pandas; do
    find "/usr/lib/python3/dist-packages/$library" -type d -name tests -prune -exec rm -r {} +
done
# The first import of pyplot scans every font.
HOME=/root MPLBACKEND=agg python3 -c 'import matplotlib.pyplot'
cp -r /root/.cache /home/user/
chown -R user: /home/user/.cache
