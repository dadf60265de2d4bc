"""Runs a command: the job's text is its stdin, and its stdout is the job's result."""

from collections.abc import Sequence

from lowtide.jobs.handlers.call import RESULT_BYTES
from lowtide.jobs.handlers.environment import job_variables
from lowtide.jobs.handlers.launch import Launch, cut_short, job_input, text_as_result
from lowtide.jobs.handlers.output import Stream
from lowtide.jobs.handlers.reporting import REPORT_VARIABLE
from lowtide.jobs.handlers.supervision import Keepers, Process
from lowtide.jobs.handlers.tally import Tally
from lowtide.jobs.outcome import Outcome


def run_command(argv: Sequence[str], keepers: Keepers, launch: Launch) -> Outcome:
    execution, workspace = launch.execution, launch.workspace
    stdout = Stream(execution.log.write, launch.secrets, RESULT_BYTES)
    stderr = Stream(execution.log.write, launch.secrets)
    environment = {
        **launch.environment,
        **job_variables(execution),
        REPORT_VARIABLE: workspace.scratch,
    }
    with Process(keepers, argv, environment, workspace.path, stdin=job_input(execution)) as process:
        ending = process.follow(execution, stdout, stderr)
    assert ending

    output = stdout.excerpt() or stderr.excerpt()
    outcome = cut_short(ending, execution, argv[0], output)
    if outcome is None and ending.status == 0:
        outcome = Outcome(
            "succeeded", result_json=text_as_result(stdout.head, stdout.size), output=output
        )
    elif outcome is None:
        error = ": ".join(filter(None, [ending.describe_exit(), stderr.last_line()]))
        outcome = Outcome("failed", output=output, error=error, traceback=stderr.ending())
    tally = Tally(execution, launch.secrets)
    tally.add_file(workspace.scratch)
    return tally.settle(outcome)
