-- Dropping the ended jobs that are past the limits, unless jobs/records/keeping says to spare them.
-- include jobs/records/job_keys
-- include jobs/records/keeping
-- include jobs/records/sizes
-- include jobs/rq/runs

local dropping = { STATES = { "succeeded", "failed", "canceled", "expired" } }
do
  local SOONEST_MS, LATEST_MS = 1000, 600000
  local MOST_AT_ONCE = 1000

  -- Has the next sweep look at those of these jobs that are spared.
  function dropping.look_again(ids)
    for first = 1, #ids, MOST_AT_ONCE do
      local arguments = {}
      for i = first, math.min(#ids, first + MOST_AT_ONCE - 1) do
        add_pair(arguments, "0", ids[i])
      end
      call("ZADD", KEY.SPARED, "XX", unpack(arguments))
    end
  end

  -- The key of a job outlives it, and may have gone to another job since.
  local function own_key(job)
    local key = job.lt_key and KEY.IDEMPOTENCY .. job.lt_key
    return key and call("HGET", key, "id") == job.id and key
  end

  local function unlist(id, state)
    keeping.unlist(id, state)
    call("ZREM", record.index(state), id)
    call("ZREM", KEY.NEEDS_PERSON, id)
    sizes.forget(id)
  end

  -- Deletes an ended job with all that is its own. It does not ask whether the job is needed.
  function dropping.drop(job, is_with_key)
    unlist(job.id, job.state)
    indexes.remove(job, job.state)
    rq.unregister(job.lane.name, job.id)
    if job.lt_children then dropping.look_again(call("LRANGE", KEY.CHILDREN .. job.id, 0, -1)) end
    if job.lt_reply then dropping.look_again({ job.lt_reply }) end
    local key = own_key(job)
    if key and is_with_key then
      call("UNLINK", key)
    elseif key then
      call("PEXPIRE", key, digits(policy.key_retention_ms), "NX")
    end
    call("UNLINK", unpack(job_keys.of(job.id)))
    record.forget(job.id)
  end

  -- It stays listed, but counts towards no limit. The older it is, the rarer the looks at it.
  local function spare(job)
    local age_ms = now_ms - (tonumber(job.lt_ended) or 0)
    local next_ms = now_ms + math.min(math.max(age_ms / 10, SOONEST_MS), LATEST_MS)
    call("ZREM", KEY.DROP_ORDER .. job.state, job.id)
    if call("ZADD", KEY.SPARED, digits(next_ms), job.id) == 0 then return end
    sizes.forget(job.id)
    rq.register(job.lane.name, job.id, job.state)
    local key = own_key(job)
    if key then call("PERSIST", key) end
  end

  -- For an ended job that is past the limits. Returns whether that changed what is needed.
  function dropping.let_go(job)
    if keeping.is_needed(job) then
      keeping.hold_head(job)
      return spare(job)
    end
    local head = keeping.head_of(job)
    if not head then
      dropping.drop(job)
      return true
    end
    spare(job)
    if call("SREM", KEY.KEEPERS .. head.id, job.id) == 0 then return false end
    dropping.look_again({ head.id })
    return true
  end

  -- Whether it is only waiting for the sweep, since its head has gone. It must not run without it.
  function dropping.is_left_over(job)
    return (job.lt_parent or job.lt_replies_to)
      and not keeping.head_of(job)
      and call("ZSCORE", KEY.SPARED, job.id)
      and not keeping.is_needed(job)
  end

  -- For an entry of a state's order. RQ's own settings say how long a stock job's record stays.
  function dropping.let_go_of(id, state)
    local job = record.load(id)
    if job and job.state ~= state then
      call("ZREM", KEY.DROP_ORDER .. state, id)
      call("ZREM", record.index(state), id)
    elseif job and not job.lane.is_stock then
      dropping.let_go(job)
    else
      unlist(id, state)
      -- A record that is no job yet may be one that a stock producer has only begun to write.
      if not job then call("UNLINK", unpack(job_keys.of(id), 2)) end
    end
  end

  -- Lets go of the jobs past `retention` or `max_ended_jobs`. Returns whether more may be.
  function dropping.enforce(most_kept, most)
    local kept_from_us, is_behind = digits(now_us - policy.retention_ms * 1000), false
    for _, state in ipairs(dropping.STATES) do
      local order = KEY.DROP_ORDER .. state
      local old = call("ZCOUNT", order, "-inf", kept_from_us)
      local count = math.min(most, math.max(old, call("ZCARD", order) - most_kept))
      for _, id in ipairs(count > 0 and call("ZRANGE", order, 0, count - 1) or {}) do
        dropping.let_go_of(id, state)
      end
      is_behind = is_behind or count == most
    end
    return is_behind
  end

  -- Asks again about some spared jobs. Returns whether it is worth going on at once.
  function dropping.review_spared(most)
    local has_changed = false
    for _, id in ipairs(due(KEY.SPARED, most)) do
      local job = record.load(id)
      if job and job.lt_ended and not job.lane.is_stock then
        has_changed = dropping.let_go(job) or has_changed
      else
        call("ZREM", KEY.SPARED, id)
        for _, state in ipairs(not job and dropping.STATES or {}) do
          dropping.let_go_of(id, state)
        end
      end
    end
    return has_changed
  end
end
