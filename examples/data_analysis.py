"""Uploads a table, analyses it in steps that share their variables, and saves a chart as revenue.png.

sandfork setup --interpreter && sandfork serve &
export E2B_API_URL=http://127.0.0.1:7777/e2b E2B_SANDBOX_URL=http://127.0.0.1:7777/e2b E2B_API_KEY=e2b_0
pip install e2b-code-interpreter && python examples/data_analysis.py
"""

import base64
from pathlib import Path

from e2b_code_interpreter import Sandbox

SALES = """region,units,price
north,12,9.5
south,7,11.0
west,20,8.0
north,9,9.5
south,15,11.0
"""
CELLS = [
    "import pandas as pd\nsales = pd.read_csv('sales.csv')",
    "revenue = (sales.units * sales.price).groupby(sales.region).sum()",
    "print('best region:', revenue.idxmax())",
    "revenue.plot.bar(title='Revenue by region', rot=0);",
]


def main() -> None:
    with Sandbox.create() as sandbox:
        sandbox.files.write("sales.csv", SALES)
        for cell in CELLS:
            execution = sandbox.run_code(cell, on_stdout=lambda output: print(output.line, end=""))
            if execution.error:
                raise SystemExit(execution.error.traceback)
            for result in execution.results:
                if result.png:
                    Path("revenue.png").write_bytes(base64.b64decode(result.png))
                    print("saved revenue.png")


if __name__ == "__main__":
    main()
