// Installs ci-parallel and hands the step over to it. The runner gives the token of its cache and
// artifact services to a node action, but not to the steps of a composite one.
import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import { once } from "node:events";
import { constants, tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const CANCEL_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"];
const installer = fileURLToPath(new URL("install.sh", import.meta.url));
// Each copy of the action has one environment, so that a second use in a job installs nothing.
const copy = createHash("sha256").update(installer).digest("hex").slice(0, 12);
const environment = join(process.env.RUNNER_TEMP || tmpdir(), `ci-parallel-${copy}`);

// Waits for a child and returns its exit code, as a shell would report it.
async function exitCodeOf(child, onSignal) {
  for (const name of CANCEL_SIGNALS) process.on(name, onSignal);
  const [code, signal] = await once(child, "exit");
  for (const name of CANCEL_SIGNALS) process.off(name, onSignal);
  return code ?? 128 + constants.signals[signal];
}

function install() {
  // pip and uv have no use for the runner's tokens, or for inputs, which may hold secrets.
  const variables = Object.entries(process.env).filter(([name]) => !/^(ACTIONS|INPUT)_/.test(name));
  const child = spawn("bash", [installer, environment], {
    env: Object.fromEntries(variables),
    stdio: "inherit",
    detached: true,
  });
  // A cancel signals only this process, so it has to end the installer's whole group.
  return exitCodeOf(child, (signal) => {
    process.kill(-child.pid, "SIGKILL");
    process.exit(128 + constants.signals[signal]);
  });
}

function run() {
  const python = join(environment, "bin", "python");
  // -I keeps the job's PYTHONPATH and working directory out of our imports.
  const args = ["-I", "-m", "ci_parallel", "action", "--host"];
  // Python takes this process's place, so every signal of a cancel reaches it, SIGKILL too.
  if (process.execve) process.execve(python, [python, ...args], process.env);
  // act runs the node that is on the path, and one older than 22.15 has no execve.
  const child = spawn(python, args, { stdio: "inherit" });
  return exitCodeOf(child, (signal) => child.kill(signal));
}

try {
  process.exitCode = (await install()) || (await run());
} catch (error) {
  const reason = error.path === "bash" ? "it needs bash on the path" : error.message;
  console.error(`::error::the host action of ci-parallel could not start: ${reason}`);
  process.exitCode = 1;
}
