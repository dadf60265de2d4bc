-- A job that goes back in line after an execution: as it was, or to be tried again.
-- include jobs/running/ending

local retries = {}
do
  -- A provider that turns a job away for ever must not keep it for ever.
  local MOST_PUT_BACKS = 20

  function retries.put_back(job, outcome)
    local is_counted = outcome.hold and not outcome.is_blameless
    local put_backs = (job.lt_put_backs or 0) + (is_counted and 1 or 0)
    if put_backs > MOST_PUT_BACKS then
      outcome.error = "turned away " .. put_backs .. " times: " .. (outcome.error or "")
      outcome.needs_person = true
      return ending.finish(job, "failed", outcome)
    end
    -- A job that was only handed back unstarted has nothing to tell.
    if outcome.hold or outcome.details or (job.lt_spent or 0) > 0 then
      history.add_execution(job, outcome)
    end
    waiting.enter(job, {
      lt_put_backs = put_backs > 0 and put_backs,
      lt_attempts = math.max(0, (job.lt_attempts or 1) - 1),
      lt_needs = outcome.needs,
      lt_started = false,
      started_at = false,
      lt_error = outcome.error,
    }, true, outcome.back_at_ms)
  end

  -- The job has stopped in the middle of its work, and keeps its place and its attempt. However
  -- often it is turned away, giving up would only throw that work away.
  function retries.park(job, outcome)
    history.add_execution(job, {
      state = "parked",
      error = outcome.error,
      details = outcome.details,
    })
    sessions.tie(job)
    waiting.enter(job, {
      lt_parked = 1,
      lt_parks = (job.lt_parks or 0) + ((outcome.has_worked or not job.lt_parks) and 1 or 0),
      lt_attempts = math.max(0, (job.lt_attempts or 1) - 1),
      lt_needs = outcome.needs,
      lt_deadline = false,
      lt_started = false,
      started_at = false,
      lt_error = outcome.error,
    }, true, outcome.back_at_ms)
  end

  -- The job has done a part of its work, and goes on when the children of that part have ended.
  -- It keeps its place and its attempt, and no longer has a deadline, since it has started.
  function retries.go_on_after_children(job, outcome)
    history.add_execution(
      job,
      { state = "waited_for_children", summary = outcome.summary, details = outcome.details }
    )
    if outcome.session then sessions.tie(job) end
    journal.begin_anew(job)
    waiting.enter(job, {
      lt_deferred = 1,
      lt_then = outcome.next_step,
      lt_run_anyway = outcome.run_anyway and "1" or false,
      lt_stage = (job.lt_stage or 0) + 1,
      lt_stage_from = job.lt_children and job.lt_children - (job.lt_spawned or 0) or false,
      lt_stage_to = job.lt_children or false,
      lt_spawned = false,
      lt_attempts = math.max(0, (job.lt_attempts or 1) - 1),
      lt_failures = false,
      lt_deadline = false,
      lt_error = false,
      lt_started = false,
      started_at = false,
    }, true)
  end

  function retries.retry(job, outcome)
    batches.note_retry(job)
    history.add_execution(job, outcome)
    if outcome.rq_fields then record.set(job, outcome.rq_fields) end
    if outcome.rq_result then rq.add_result(job, outcome.rq_result, outcome) end
    local fields =
      { lt_failures = (job.lt_failures or 0) + 1, lt_error = outcome.error, lt_remote = false }
    local has_succeeded = outcome.state == "succeeded" and job.status ~= "canceled"
    waiting.enter(job, fields, outcome.at_front, now_ms + outcome.retry_in_ms)
    if job.lane.is_stock then
      ending.owe_maintenance(job, has_succeeded and "finished" or job.status)
    end
  end
end
