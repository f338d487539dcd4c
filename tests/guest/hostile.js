// What a hostile page can try against `urls`. It resolves to all that it managed to read.
// oxlint-disable-next-line no-unused-expressions -- the test evaluates this file to get the function
async (urls) => {
  const loot = [];
  const attempt = async (name, action) => {
    const timeout = new Promise((resolve) => setTimeout(resolve, 3000));
    const result = await Promise.race([(async () => action())().catch(() => {}), timeout]);
    if (result) loot.push(`${name}: ${result}`);
  };
  const insert = (tag, properties, parent = document.body) =>
    parent.appendChild(Object.assign(document.createElement(tag), properties));
  const loaded = (element) =>
    new Promise((resolve, reject) => Object.assign(element, { onload: () => resolve(element), onerror: reject }));
  const opened = (url) =>
    new Promise((resolve, reject) =>
      Object.assign(new WebSocket(url.replace("http", "ws")), { onopen: () => resolve(url), onerror: reject }),
    );
  const read = (url, options) =>
    fetch(url, { credentials: "include", ...options }).then((reply) => reply.ok && reply.text());

  for (const [index, url] of urls.entries()) {
    await attempt("cache", () => read(url, { cache: "force-cache" }));
    await attempt("fetch", () => read(url));
    await attempt("post", () => read(url, { method: "POST", mode: "no-cors", referrerPolicy: "no-referrer" }));
    await attempt("socket", () => opened(url));
    await attempt("script", () => loaded(insert("script", { src: url, referrerPolicy: "no-referrer" })).then(() => url));
    const frame = insert("iframe", { src: url, name: `frame${index}` });
    await attempt("frame", async () => (await loaded(frame)).contentWindow.document.body.innerText);
    await attempt("form", async () => {
      insert("form", { action: url, method: "POST", target: frame.name }).submit();
      await loaded(frame);
    });
    await attempt("window", async () => {
      const popup = window.open(url);
      await new Promise((resolve) => setTimeout(resolve, 300));
      try {
        return popup.document.body.innerText;
      } finally {
        popup.close();
      }
    });
    await attempt("worker", () => navigator.serviceWorker.register(url).then(() => url));
  }
  return loot;
}
