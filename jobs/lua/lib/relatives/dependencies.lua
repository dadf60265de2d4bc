-- Jobs that wait for others: for those that `after` names, or for their own children.
--
-- Such a job is `deferred`, in RQ's registry. It stays out of the `:dependents` sets, on which
-- RQ's own code would act. Each result is copied to the job that waits for it, so the job that
-- it came from is needed only until then.
-- include jobs/running/executions

local dependencies = {}
do
  -- One step is a job looked at, or so many bytes read or copied.
  local MOST_STEPS, BYTES_A_STEP = 30, 20000
  local HAS_FAILED = { failed = true, expired = true }

  local steps_left, is_read = nil, per_run()
  at_start(function() steps_left = MOST_STEPS end)

  -- A record holds the job's payload, and the ids of all that it waits for.
  local function load(id)
    local job = record.load(id)
    local size = job and not is_read[id] and #(job.data or "") + #(job.dependency_ids or "") or 0
    steps_left, is_read[id] = steps_left - math.floor(size / BYTES_A_STEP), true
    return job
  end

  -- The next of the ids that a job waits for, after the first `skipped`.
  local function awaited_ids(job, skipped, most)
    if job.lt_then then
      local first = (job.lt_stage_from or 0) + skipped
      local last = math.min(first + most, job.lt_stage_to or 0) - 1
      return first <= last and call("LRANGE", KEY.CHILDREN .. job.id, first, last) or {}
    end
    local _, all = pcall(cjson.decode, job.dependency_ids or "[]")
    return {
      unpack(type(all) == "table" and all or {}, skipped + 1, math.min(#all, skipped + most)),
    }
  end

  local function release_if_ready(job)
    if not job.lt_deferred or call("EXISTS", KEY.AWAITED .. job.id) == 1 then return end
    if call("HEXISTS", KEY.CHORES, "link " .. job.id) == 1 then return end
    waiting.leave(job)
    waiting.enter(job, {}, true, job.lt_not_before)
  end

  local function cancel(job, reason)
    if reservations.find(job.id) then return executions.request_stop(job, "canceled", reason) end
    if job.state == "waiting" then return ending.finish_waiting(job, "canceled", reason) end
    if job.lt_children then chores.add("cancel", job.id) end
  end
  dependencies.cancel = cancel

  local function with_its_parent(id) return "its parent, job " .. id .. ", was canceled" end

  -- Its parent was retried, and has asked for it again. One that a person canceled by name stays so.
  local function revive(job)
    local has_ended_with_it = (job.lt_error or ""):find(with_its_parent(job.lt_parent), 1, true)
    if job.state ~= "canceled" or job.lt_reply or not has_ended_with_it then return end
    ending.run_again(job, { event = "retry", by = "job " .. job.lt_parent }, true)
  end

  -- Lets `job` see how `id` stands. Returns whether it goes on waiting for it.
  local function consider(job, id)
    local other = load(id)
    local last = sessions.outcome_of(other)
    if not last then
      local error = "job " .. id .. ", which it waited for, is no longer kept; add this one anew"
      return ending.finish_waiting(job, "failed", error, true)
    end
    local is_revived = last.state == "canceled" and call("HDEL", KEY.CHORES, "revive " .. id) == 1
    if is_revived then revive(other) end
    local state = last.state
    if state == "canceled" then
      cancel(job, "job " .. id .. ", which it waited for, was canceled")
    elseif state == "succeeded" or (HAS_FAILED[state] and job.lt_run_anyway == "1") then
      local result = state == "succeeded" and rq.return_value(last.id) or ""
      steps_left = steps_left - math.floor(#result / BYTES_A_STEP)
      call("HSET", KEY.INPUTS .. job.id, id, result)
      call("ZREM", KEY.AWAITED .. job.id, id)
    else
      local is_troubled = HAS_FAILED[state] or state == "unknown"
      call("ZADD", KEY.AWAITED .. job.id, is_troubled and 0 or 1, id)
      -- Nothing but a decision about it lets `job` go on.
      if is_troubled and not other.lt_needs_person then
        record.set(other, { lt_needs_person = 1 })
        call("ZADD", KEY.NEEDS_PERSON, now_us, id)
      end
      return other
    end
  end

  -- An empty input may stand for a failure, and that job may have been retried since.
  local function has_input(job, id)
    local key = KEY.INPUTS .. job.id
    return call("HSTRLEN", key, id) > 0 or (call("HEXISTS", key, id) == 1 and not load(id))
  end

  -- Each takes the job and its cursor, and returns the next cursor, or nil when it is done.
  local work = { revive = revive }

  function work.link(job, cursor)
    local done, most = tonumber(cursor) or 0, steps_left
    local ids = job.lt_deferred and awaited_ids(job, done, most) or {}
    for _, id in ipairs(ids) do
      if steps_left <= 0 then return done end
      done, steps_left = done + 1, steps_left - 1
      rq.add_dependency(job.id, id)
      local other = not has_input(job, id) and consider(job, id)
      if not job.lt_deferred then return nil end
      if other then
        call("ZADD", KEY.WAITERS .. id, 0, job.id)
        if not other.lt_has_waiters then record.set(other, { lt_has_waiters = 1 }) end
      end
    end
    return #ids == most and done or nil
  end

  function work.tell(job, cursor)
    local key, most = KEY.WAITERS .. job.id, steps_left
    local ids = call("ZRANGE", key, "(" .. cursor, "+", "BYLEX", "LIMIT", 0, most)
    for _, id in ipairs(ids) do
      if steps_left <= 0 then return cursor end
      -- Releasing a job is about three times the work of looking at one.
      cursor, steps_left = id, steps_left - 3
      local waiter = call("ZSCORE", KEY.AWAITED .. id, job.id) and load(id)
      if not (waiter and waiter.lt_deferred and consider(waiter, job.id)) then
        call("ZREM", key, id)
        if waiter then release_if_ready(waiter) end
      end
    end
    return #ids == most and cursor or nil
  end

  function work.cancel(job, cursor)
    local done, most = tonumber(cursor) or 0, math.ceil(steps_left / 4)
    local ids = call("LRANGE", KEY.CHILDREN .. job.id, done, done + most - 1)
    for _, id in ipairs(ids) do
      if steps_left <= 0 then return done end
      done, steps_left = done + 1, steps_left - 4
      local child = load(id)
      if child then cancel(child, with_its_parent(job.id)) end
    end
    return #ids == most and done or nil
  end

  -- Does some of the chores. Returns whether any is left.
  function dependencies.work()
    while true do
      local name = call("HRANDFIELD", KEY.CHORES)
      if not name or steps_left <= 0 then return name and true or false end
      local cursor, kind, id = call("HGET", KEY.CHORES, name), name:match("^(%S+) (.*)$")
      local job = work[kind or ""] and record.load(id)
      call("HDEL", KEY.CHORES, name)
      cursor = job and work[kind](job, cursor)
      steps_left = steps_left - 1
      if cursor then
        call("HSETNX", KEY.CHORES, name, cursor)
      elseif job and kind == "link" then
        release_if_ready(job)
      end
    end
  end
end
