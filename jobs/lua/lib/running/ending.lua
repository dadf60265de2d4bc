-- Ending a job: its state, RQ's result, its receipt and its event, in one step.
-- include jobs/relatives/batches
-- include jobs/records/branches
-- include jobs/records/events
-- include jobs/records/history
-- include jobs/records/job_keys
-- include jobs/records/journal
-- include jobs/records/keeping
-- include jobs/rq/meddling
-- include jobs/rq/runs
-- include jobs/running/sessions
-- include jobs/records/sizes
-- include jobs/records/stats
-- include jobs/relatives/tallies
-- include jobs/waiting/waiting

local ending = {}
do
  -- What a job's end deletes, or writes anew.
  -- stylua: ignore
  local OF_AN_OPEN_JOB = {
    "lt_due", "lt_batch", "lt_parked",
    "lt_summary", "lt_error", "lt_details", "lt_needs_person", "lt_corrects",
  }
  local STOCK_TTL_S = { succeeded = 500, failed = 31536000 }

  -- How long an ended job is kept; nil is for ever, or until a person has seen to it.
  local function kept_ms(job, outcome)
    if job.state == "unknown" then return nil end
    if not job.lane.is_stock then return policy.retention_ms end
    local ttl_s = job.state == "succeeded" and (outcome.result_ttl_s or tonumber(job.result_ttl))
      or job.state ~= "succeeded" and tonumber(job.failure_ttl)
      or STOCK_TTL_S[job.state]
      or STOCK_TTL_S.failed
    return ttl_s >= 0 and ttl_s * 1000 or nil
  end

  -- A stock job's keys expire, as they do under RQ. Ours are the affair of jobs/records/keeping.
  local function expire_stock(job, ms)
    for _, key in ipairs(job_keys.of_stock(job)) do
      call("PEXPIRE", key, digits(ms))
    end
    job.is_deleted = ms == 0
  end

  -- Leaves a note for RQ's own code, if other jobs wait for this one or for its RQ rate limit.
  -- `verdict` is the status by which its dependents should judge it.
  function ending.owe_maintenance(job, verdict, ms)
    if not job.rate_limit_key and not rq.has_dependents(job.id) then return end
    local note = {
      id = job.id,
      queue = job.lane.name,
      verdict = verdict,
      status = job.status,
      kept_ms = ms and math.max(ms, 1) or nil,
      rate_limit_key = job.rate_limit_key,
      rate_limit_concurrency = job.rate_limit_concurrency,
    }
    call("SADD", KEY.RQ_MAINTENANCE, cjson.encode(note))
  end

  -- `outcome` may have summary, error, details, needs_person, corrects, and RQ's encoded result.
  -- That of a person has resolved_by, and ended_ms and ended_at, when the job really ended.
  function ending.finish(job, state, outcome)
    local needs_person, batch = state == "unknown" or outcome.needs_person, job.lt_batch
    local runs_again = state ~= "unknown" and rq.is_enqueued_again(job)
    local was_canceled = job.status == "canceled" -- through RQ, which lets a running job finish
    record.clear(job, OF_AN_OPEN_JOB)
    record.move(job, state, {
      ended_at = outcome.ended_at or rq.now(),
      lt_ended = outcome.ended_ms or DIGITS[now_ms],
      lt_resolved = outcome.resolved_by and now_ms,
      lt_resolved_by = outcome.resolved_by,
      lt_summary = outcome.summary,
      lt_error = outcome.error,
      lt_details = outcome.details,
      lt_needs_person = needs_person and 1 or nil,
      lt_corrects = outcome.corrects,
      status = outcome.rq_status,
    })
    -- A late outcome may yet put an unknown job back, and must find that it was canceled.
    if job.lt_stop and state ~= "unknown" then
      record.set(job, { lt_stop = false, lt_stop_reason = false })
    end
    rq.add_result(job, outcome.rq_result or state, outcome)
    if (job.lt_calls or job.lt_damaged) and state == "succeeded" then journal.forget(job) end
    sizes.settle(job, outcome)
    if needs_person then call("ZADD", KEY.NEEDS_PERSON, now_us, job.id) end
    stats.count(job.lane.provider, "ended:" .. state)
    events.publish("ended", job)
    if batch then tallies.count_end(batch, job) end
    if (job.batch or job.lt_borrowers) and not outcome.corrects then batches.note_end(job) end
    if job.lt_resumes then sessions.unwatch(job.id) end
    -- Those that wait for a job that was answered hear of the reply's end.
    if job.lt_has_waiters then chores.add("tell", job.id) end
    if job.lt_replies_to then
      for _, earlier in ipairs(sessions.earlier(job)) do
        if earlier.lt_has_waiters then chores.add("tell", earlier.id) end
      end
    end
    if job.lt_children and state == "canceled" then chores.add("cancel", job.id) end

    local ms = not runs_again and kept_ms(job, outcome) or nil
    ending.owe_maintenance(
      job,
      was_canceled and "canceled" or job.status,
      state ~= "unknown" and ms
    )
    if runs_again then
      ending.reopen(job)
      return record.move(job, "waiting", { lt_failures = false, lt_put_backs = false })
    end
    if ms ~= 0 then rq.register(job.lane.name, job.id, outcome.rq_registry or state, ms) end
    if state ~= "unknown" then keeping.note_end(job) end
    if ms and job.lane.is_stock then expire_stock(job, ms) end
    if job.lt_key then
      local key = KEY.IDEMPOTENCY .. job.lt_key
      call("HSET", key, "state", state)
      if not keeping.is_needed(job) then call("PEXPIRE", key, digits(policy.key_retention_ms)) end
    end
  end

  -- Undoes an end, for a job that gets another run or another outcome.
  function ending.reopen(job)
    history.keep(job)
    sizes.forget(job.id)
    rq.unregister(job.lane.name, job.id)
    call("ZREM", KEY.NEEDS_PERSON, job.id)
    for _, key in ipairs(job.lane.is_stock and job_keys.of_stock(job) or {}) do
      call("PERSIST", key)
    end
    if job.lt_ended then
      keeping.unlist(job.id, job.lt_state or job.state)
      keeping.hold_head(job)
    end
    if job.lt_key then call("PERSIST", KEY.IDEMPOTENCY .. job.lt_key) end
    record.set(job, {
      lt_summary = false,
      lt_error = false,
      lt_details = false,
      lt_needs_person = false,
      lt_ended = false,
      ended_at = false,
      lt_lost = false,
      lt_corrects = false,
      lt_resolved = false,
      lt_resolved_by = false,
      lt_stop = false,
      lt_stop_reason = false,
    })
  end

  -- A person has seen to an ended job, with a reply or a review.
  function ending.mark_answered(job)
    if job.state == "unknown" then
      local outcome = {
        corrects = job.state,
        details = job.lt_details,
        error = job.lt_error,
        ended_ms = job.lt_ended,
        ended_at = job.ended_at,
      }
      ending.reopen(job)
      ending.finish(job, "failed", outcome)
    end
    record.set(job, { lt_needs_person = false })
    call("ZREM", KEY.NEEDS_PERSON, job.id)
    -- Unless a reply stands for it, whoever waits for it still needs a decision.
    if job.lt_has_waiters then chores.add("tell", job.id) end
    if job.lt_origin then events.publish("replied", job) end
  end

  function ending.finish_waiting(job, state, error, needs_person)
    waiting.leave(job)
    ending.finish(job, state, { error = error, needs_person = needs_person })
  end

  function ending.expire(job)
    ending.finish_waiting(job, "expired", "its deadline passed before it could start")
  end

  -- Gives an ended job a fresh start, at the back of its lane. That spends money again, so it is
  -- audited. Without a `decision`, it was stock RQ that asked.
  function ending.run_again(job, decision, is_audited)
    decision = decision or { event = "retry", by = "rq requeue" }
    if not is_audited then
      audit("retry", "job:" .. job.id, decision.by, "it had ended as " .. job.state)
    end
    history.add_decision(job, decision)
    ending.reopen(job)
    sessions.start_again(job)
    batches.note_retry(job)
    if job.lt_children then shares.forget_spent("family:" .. job.id) end
    waiting.enter(job, {
      lt_deferred = not job.lane.is_stock and (job.lt_then or job.dependency_ids) and 1 or nil,
      lt_failures = false,
      lt_losses = false,
      lt_put_backs = false,
      lt_tried = false,
      lt_unbatched = false,
      lt_misses = false,
      lt_remote = false,
      lt_spent_before = job.lt_spent or false,
      lt_started = false,
      lt_deadline = job.lt_deadline and job.lt_deadline > now_ms and job.lt_deadline or false,
    })
  end
end
