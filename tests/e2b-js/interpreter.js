// Run by test_code.py.
import assert from "node:assert/strict";
import { Sandbox } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create();
await sandbox.runCode("x = 6");
const execution = await sandbox.runCode("print('hi'); x * 7");
assert.deepEqual([execution.text, execution.logs.stdout], ["42", ["hi\n"]]);

const context = await sandbox.createCodeContext();
assert.equal((await sandbox.runCode("x", { context })).error.name, "NameError");
await sandbox.kill();
console.log("done");
