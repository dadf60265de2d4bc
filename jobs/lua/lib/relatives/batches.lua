-- A batch: an RQ group, with its rows in input order and a hash of its own.
--
-- Its jobs are counted by its indexes.
-- include jobs/records/indexes
-- include jobs/rq/rq

local batches = { ALL_GROUPS = RQ_PREFIX .. ":groups" }
do
  function batches.key(name) return KEY.BATCH .. name end
  function batches.members_key(name) return rq.key("group", name) end
  function batches.scope(name) return "batch:" .. name end

  local FLAGS = { "created", "notify_once", "is_deleted" }

  -- Its flags; false if there is no such batch.
  batches.find = once(function(name)
    local flags, values = {}, call("HMGET", batches.key(name), unpack(FLAGS))
    for i, flag in ipairs(FLAGS) do
      flags[flag] = values[i]
    end
    return flags.created and flags
  end)

  local function flag_of(job, flag) return job.batch and (batches.find(job.batch) or {})[flag] end

  -- Each batch that a job is in, as its own or borrowed, unless that is being deleted.
  local function names_of(job)
    local names = {}
    for name in (indexes.batches_of(job) or ""):gmatch("%S+") do
      local flags = batches.find(name)
      names[#names + 1] = flags and not flags.is_deleted and name or nil
    end
    return names
  end

  -- A batch keeps its ended jobs for as long as it is kept itself.
  function batches.keep(job) return names_of(job)[1] ~= nil end
  function batches.takes_relatives_of(job)
    return flag_of(job, "created") and not flag_of(job, "is_deleted")
  end
  function batches.notifies_once(job) return flag_of(job, "notify_once") end

  function batches.count(name, states)
    gathered.flush()
    local total, by_state = 0, {}
    for _, state in ipairs(states) do
      by_state[state] = call("ZCARD", indexes.key(state, "batch " .. name))
      total = total + by_state[state]
    end
    return total, by_state
  end

  -- The producer may die before the batch is whole, so this runs out.
  function batches.is_filling(name)
    return (tonumber(call("HGET", batches.key(name), "filling_until")) or 0) > now_ms
  end

  -- Publishes the tally if the batch is whole and all of its jobs have ended.
  function batches.tally(name)
    if batches.count(name, indexes.OPEN) > 0 or batches.is_filling(name) then return end
    local total, by_state = batches.count(name, indexes.STATES)
    if total < (batches.find(name).notify_once and 1 or 2) then return end
    local fields = { kind = "tally", at = now_ms, id = name, batch = name }
    fields.spent = call("HGET", batches.key(name), "spent") or nil
    for state, count in pairs(by_state) do
      fields["state:" .. state] = count > 0 and count or nil
    end
    call("XADD", KEY.EVENTS, "*", from_map(fields))
  end

  function batches.note_end(job)
    for _, name in ipairs(names_of(job)) do
      at_end["batch " .. name] = function()
        call("ZADD", KEY.BATCHES, "XX", now_ms, name)
        batches.tally(name)
      end
    end
  end

  -- Only a person can raise its budget, so they are told, once for each amount that runs out.
  function batches.note_spent(name, blocker)
    local limit = digits(blocker.limit)
    if not batches.find(name) or call("HGET", batches.key(name), "told_of") == limit then return end
    call("HSET", batches.key(name), "told_of", limit)
    local event = { kind = "held", at = digits(now_ms), id = name, hold = cjson.encode(blocker) }
    call("XADD", KEY.EVENTS, "*", from_map(event))
  end

  -- `rows` are the parts of what it has `used`, by their day and names, as a job keeps them.
  function batches.charge(job, used, rows)
    local amounts = { spent = used.cost, saved = used.saved }
    for names, row in pairs(rows or {}) do
      local field = "tier:" .. names:match("^%S+ %S+ %S* %S+ %S* (%S+)")
      if row.cost and field ~= "tier:standard" then
        amounts[field] = (amounts[field] or 0) + row.cost
      end
    end
    for _, name in ipairs(used.cost and names_of(job) or {}) do
      for field, amount in pairs(amounts) do
        call("HINCRBY", batches.key(name), field, digits(amount))
      end
    end
  end

  -- What its earlier attempt cost is in the batch's total, but no count of states has that attempt.
  function batches.note_retry(job)
    if (job.lt_spent or 0) > 0 and flag_of(job, "created") then
      call("HINCRBY", batches.key(job.batch), "retried", 1)
    end
  end

  -- All but its jobs.
  function batches.remove(name)
    local keys =
      { batches.key(name), KEY.ROWS .. name, KEY.BORROWED .. name, KEY.LIKENESSES .. name }
    for _, state in ipairs(indexes.STATES) do
      keys[#keys + 1] = indexes.key(state, "batch " .. name)
    end
    call("UNLINK", KEY.SHARED .. batches.scope(name), unpack(keys))
    call("SREM", batches.ALL_GROUPS, name)
    call("ZREM", KEY.BATCHES, name)
  end
end
