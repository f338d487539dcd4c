// Run by test_e2b.py.
import assert from "node:assert/strict";
import { CommandExitError, FileNotFoundError, Sandbox } from "e2b";

const sandbox = await Sandbox.create({ envs: { WHO: "node" }, metadata: { "a b&c": "d+e%" } });
const { commands, files, pty } = sandbox;

assert.equal((await commands.run("echo $WHO $USER")).stdout, "node user\n");
await assert.rejects(commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);

const cat = await commands.run("cat", { background: true, stdin: true });
assert.ok((await commands.list()).some(({ pid }) => pid === cat.pid));
await commands.sendStdin(cat.pid, "é");
await commands.closeStdin(cat.pid);
assert.equal((await cat.wait()).stdout, "é");

let screen = "";
const terminal = await pty.create({ cols: 80, rows: 24, onData: (data) => (screen += Buffer.from(data)) });
await pty.resize(terminal.pid, { cols: 101, rows: 33 });
await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(screen, /33 101/);

assert.equal(await files.makeDir("dir"), true);
const seen = Promise.withResolvers();
const watch = await files.watchDir("dir", seen.resolve);
await files.write([
  { path: "dir/a b.txt", data: "one" },
  { path: "dir/sub/é.txt", data: "two" },
]);
assert.equal((await seen.promise).name, "a b.txt");
await watch.stop();
assert.deepEqual((await files.list("dir", { depth: 2 })).map(({ name }) => name), ["a b.txt", "sub", "é.txt"]);
assert.equal(await (await fetch(await sandbox.downloadUrl("dir/sub/é.txt"))).text(), "two");
await assert.rejects(files.read("missing"), FileNotFoundError);

const listed = await Sandbox.list({ query: { metadata: { "a b&c": "d+e%" } } }).nextItems();
assert.deepEqual(listed.map(({ sandboxId }) => sandboxId), [sandbox.sandboxId]);
assert.equal((await sandbox.getMetrics()).length, 1);

await sandbox.pause();
assert.equal(await sandbox.isRunning(), false);
await Sandbox.connect(sandbox.sandboxId);
const [fork] = await sandbox.fork();
assert.equal(await fork.files.read("dir/a b.txt"), "one");
await Promise.all([fork.kill(), sandbox.kill()]);
assert.equal(await sandbox.isRunning(), false);
console.log("done");
