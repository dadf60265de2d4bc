-- What is live keeps what it needs. This library alone says whether an ended job is still needed.
--
-- No job of ours expires by itself. It stands in KEY.DROP_ORDER until it is past the limits, and
-- then jobs/records/dropping asks here. A job that must stay is *spared*, and asked about again.
--
-- A child hangs on its parent, and a reply on the job that it answers: its *head*. A head has the
-- cap, the board and the workspace, and finds what it has paid for among those that hang on it.
-- So they go together: a head stays until none of those is its *keeper* any more, and they stay
-- for as long as it does.
-- include jobs/relatives/batches
-- include jobs/records/record

local keeping = {}
do
  function keeping.note_end(job)
    gathered.write("ZADD", KEY.DROP_ORDER .. job.state, DIGITS[now_us], job.id)
  end

  local MOST_STALE = 20
  local LONGEST_DELIVERY_MS = 7 * 86400000

  -- Whether any member of a set still counts. Those that do not are taken out on the way.
  local function has_any(pick, remove, key, still_counts)
    for _ = 1, MOST_STALE do
      local id = call(pick, key)
      if not id then return false end
      if still_counts(id) then return true end
      call(remove, key, id)
    end
    return true
  end

  function keeping.is_for_person(job)
    return job.state == "unknown" or job.lt_needs_person or job.lt_review == "open"
  end

  local function is_awaited(job)
    local function waits(id) return call("ZSCORE", KEY.AWAITED .. id, job.id) end
    return job.lt_has_waiters and has_any("ZRANDMEMBER", "ZREM", KEY.WAITERS .. job.id, waits)
  end

  function keeping.has_keeper(job)
    local function exists(id) return call("EXISTS", rq.key("job", id)) == 1 end
    return (job.lt_children or job.lt_reply)
      and has_any("SRANDMEMBER", "SREM", KEY.KEEPERS .. job.id, exists)
  end

  -- For each webhook: the key of its undelivered messages, as dispatcher/keys.py names it, and
  -- the time of the first event that it has yet to collect.
  local webhooks = once(function()
    local found = {}
    for name, position in pairs(to_map(call("HGETALL", KEY.CURSORS))) do
      if name:find("^webhook:") then
        local event = call("XRANGE", KEY.EVENTS, "(" .. position, "+", "COUNT", 1)[1]
        found[KEY.DESTINATION .. name .. ":born"] = event and tonumber(to_map(event[2]).at)
          or math.huge
      end
    end
    return found
  end)

  -- A webhook reads the result from the job. Its message is known by the time of the job's end.
  local function is_undelivered(job)
    if job.state ~= "succeeded" or not next(webhooks("all")) then return false end
    local at_us = call("ZSCORE", record.index(job.state), job.id) or 0
    local at_ms = math.floor(at_us / 1000)
    if now_ms - at_ms > LONGEST_DELIVERY_MS then return false end
    for messages, uncollected_ms in pairs(webhooks("all")) do
      if at_ms >= uncollected_ms then return true end
      if call("ZCOUNT", messages, digits(at_ms), digits(at_ms)) > 0 then return true end
    end
    return false
  end

  -- The needs that hold even if a person asks to delete the job, besides those of its relatives.
  function keeping.is_in_use(job)
    return keeping.is_for_person(job)
      or is_awaited(job)
      or job.lane.is_stock and rq.has_dependents(job.id)
  end

  function keeping.is_needed(job)
    return keeping.is_in_use(job)
      or batches.keep(job)
      or keeping.has_keeper(job)
      or is_undelivered(job)
  end

  function keeping.head_of(job)
    local id = job.lt_parent or job.lt_replies_to
    return id and record.load(id)
  end

  -- For a job that is new, runs again or is needed.
  function keeping.hold_head(job)
    local head = keeping.head_of(job)
    if head and call("SADD", KEY.KEEPERS .. head.id, job.id) == 1 then keeping.hold_head(head) end
  end

  -- For a job that runs again, or is dropped.
  function keeping.unlist(id, state)
    gathered.write("ZREM", KEY.DROP_ORDER .. state, id)
    call("ZREM", KEY.SPARED, id)
  end
end
