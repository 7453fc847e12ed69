"""Commands from the panel never run beside a step, whichever threads the steps are on."""

import subprocess
import sys

import pytest

from paged_quant.tests.packaging.test_imports import ROOT, START_COMFY

pytestmark = pytest.mark.comfy

TWO_THREADS = """
async def load():
    server.PromptServer(asyncio.get_running_loop())
    assert await nodes.load_custom_node(pack)

asyncio.run(load())
(safe_point,) = (module for name, module in sys.modules.items() if name.endswith(".host.step.safe_point"))
events = []

@safe_point.working()
def step():
    events.append("step")

def step_on_another_thread(seconds):
    thread = threading.Thread(target=step)
    thread.start()
    thread.join(seconds)
    return thread

with safe_point.working():
    outcome = safe_point.submit(lambda: events.append("command"))
    step_on_another_thread(None)
assert events == ["step"], "the command ran while this thread was at work"
step()
assert events == ["step", "command", "step"] and outcome.done()

def slow_command():
    rivals.append(step_on_another_thread(0.5))
    events.append("command")

events, rivals = [], []
safe_point.submit(slow_command)
step()
rivals[0].join()
assert events == ["command", "step", "step"], "a step began in the middle of the command"
"""


def test_a_command_and_a_step_on_another_thread_exclude_each_other(comfy_path, tmp_path):
    command = [sys.executable, "-c", START_COMFY + TWO_THREADS, comfy_path, ROOT, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
