#!lua flags=allow-oom
-- Record how executions ended. Runs on a full Redis too, since an outcome is worth more than
-- the memory. An outcome that was recorded before changes nothing.
--
-- Request  outcomes: job, execution, state, and what ending.finish takes; what reports.take takes;
--          calls that have ended; is_at_cap, needs, retry_in_ms, hold, or remote and poll_in_ms;
--          is_unimportable, if its worker could not call the function, for whatever cause;
--          of an agent, has_worked or early_error, session and is_parked;
--          journal, as journal.settle takes it;
--          folded_log; next_step, run_anyway; of a job on a repository, place, branch, has_changes
-- Reply    for each, the job's state if the outcome counted; else false, or "absent".
--          If with_costs is set, these are `states`, and `costs` has what each job has cost.
-- replica awaited
-- include jobs/running/settling

return reply(function() return settling.record(request.outcomes, request.with_costs) end)
