-- Ending a job: its state, RQ's result, its receipt and its event, in one step.
-- include jobs/relatives/batches
-- include jobs/records/branches
-- include jobs/records/events
-- include jobs/records/history
-- include jobs/rq/meddling
-- include jobs/rq/runs
-- include jobs/running/sessions
-- include jobs/records/sizes
-- include jobs/records/stats
-- include jobs/relatives/tallies
-- include jobs/waiting/waiting

local ending = {}
on_first_use(ending, function()
  local STOCK_TTL_S = { succeeded = 500, failed = 31536000 }

  local function keys_of(job)
    local id = job.id
    local keys = { rq.key("job", id), rq.key("results", id), KEY.LOG .. id }
    if job.lt_has_waiters then keys[#keys + 1] = KEY.WAITERS .. id end
    if job.lt_has_board then keys[#keys + 1] = KEY.BOARD .. id end
    if job.lt_children or (job.dependency_ids and not job.lane.is_stock) then
      for _, prefix in ipairs({ KEY.CHILDREN, KEY.INPUTS, KEY.SHARED .. "family:" }) do
        keys[#keys + 1] = prefix .. id
      end
      keys[#keys + 1] = rq.dependencies_key(id)
    end
    return keys
  end

  -- How long an ended job is kept; nil is until a person has seen to it.
  local function kept_ms(job, outcome)
    if job.state == "unknown" or branches.awaits_person(job) then return nil end
    if job.batch and batches.keeps(job) then return nil end
    if not job.lane.is_stock then return record.RETENTION_MS end
    local ttl_s = job.state == "succeeded" and (outcome.result_ttl_s or tonumber(job.result_ttl))
      or job.state ~= "succeeded" and tonumber(job.failure_ttl)
      or STOCK_TTL_S[job.state]
      or STOCK_TTL_S.failed
    return ttl_s >= 0 and ttl_s * 1000 or nil
  end

  function ending.keep_for(job, ms)
    local keys, argument = keys_of(job), digits(ms)
    for i = 1, #keys do
      call("PEXPIRE", keys[i], argument)
    end
  end

  local function expire_if_free(job)
    local ms = job.lt_ended and kept_ms(job, {})
    if not ms then return end
    ending.keep_for(job, ms)
    rq.register(job.lane.name, job.id, job.state, ms)
    if job.lt_key then
      call("PEXPIRE", KEY.IDEMPOTENCY .. job.lt_key, digits(record.KEY_RETENTION_MS))
    end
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
    record.move(job, state, {
      ended_at = outcome.ended_at or rq.now(),
      lt_ended = outcome.ended_ms or now_ms,
      lt_resolved = outcome.resolved_by and now_ms,
      lt_resolved_by = outcome.resolved_by,
      lt_summary = outcome.summary or false,
      lt_error = outcome.error or false,
      lt_details = outcome.details or false,
      lt_needs_person = needs_person and 1 or false,
      lt_corrects = outcome.corrects or false,
      lt_due = false,
      lt_batch = false,
      lt_parked = false,
      status = outcome.rq_status,
    })
    -- A late outcome may yet put an unknown job back, and must find that it was canceled.
    if job.lt_stop and state ~= "unknown" then
      record.set(job, { lt_stop = false, lt_stop_reason = false })
    end
    rq.add_result(job, outcome.rq_result or state, outcome)
    sizes.settle(job, outcome)
    if needs_person then call("ZADD", KEY.NEEDS_PERSON, now_us, job.id) end
    stats.count(job.lane.provider, "ended:" .. state)
    events.publish("ended", job)
    if batch then tallies.count_end(batch, job) end
    if job.batch and not outcome.corrects then batches.note_end(job) end
    if job.lt_resumes then sessions.unwatch(job.id) end
    -- Those that wait for a job that was answered hear of the reply's end.
    if job.lt_has_waiters then chores.add("tell", job.id) end
    for _, earlier in ipairs(job.lt_replies_to and sessions.earlier(job) or {}) do
      if earlier.lt_has_waiters then chores.add("tell", earlier.id) end
      expire_if_free(earlier)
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
    if ms then ending.keep_for(job, ms) end
    if job.lt_key then
      local key = KEY.IDEMPOTENCY .. job.lt_key
      call("HSET", key, "state", state)
      if ms then call("PEXPIRE", key, digits(record.KEY_RETENTION_MS)) end
    end
  end

  -- An ordinary job needs none of the rest.
  on_first_use(ending, function()
    function ending.persist(job)
      for _, key in ipairs(keys_of(job)) do
        call("PERSIST", key)
      end
    end

    -- For an ended job that may have waited for a person, and now does not.
    function ending.stop_keeping(job)
      expire_if_free(job)
      for _, earlier in ipairs(sessions.earlier(job)) do
        expire_if_free(earlier)
      end
    end

    -- For a job that has yet to end, and may be a reply.
    function ending.keep_earlier(job)
      for _, earlier in ipairs(sessions.earlier(job)) do
        ending.persist(earlier)
      end
    end

    -- Undoes an end, for a job that gets another run or another outcome.
    function ending.reopen(job)
      history.keep(job)
      sizes.forget(job.id)
      rq.unregister(job.lane.name, job.id)
      call("ZREM", KEY.NEEDS_PERSON, job.id)
      ending.persist(job)
      ending.keep_earlier(job)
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
      ending.stop_keeping(job)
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
      if job.lt_children then shares.forget_spent("family:" .. job.id) end
      waiting.enter(job, {
        lt_deferred = not job.lane.is_stock and (job.lt_then or job.dependency_ids) and 1 or nil,
        lt_failures = false,
        lt_losses = false,
        lt_put_backs = false,
        lt_tried = false,
        lt_remote = false,
        lt_spent_before = job.lt_spent or false,
        lt_started = false,
        lt_deadline = job.lt_deadline and job.lt_deadline > now_ms and job.lt_deadline or false,
      })
    end

    -- For a job that has left the index of its state. One that its batch keeps is only unlisted.
    function ending.delete(job)
      indexes.remove(job, job.state, true)
      sizes.forget(job.id)
      if batches.keeps(job) then return end
      batches.leave(job)
      rq.unregister(job.lane.name, job.id)
      call("ZREM", KEY.NEEDS_PERSON, job.id)
      call("UNLINK", unpack(keys_of(job)))
    end
  end)
end)
