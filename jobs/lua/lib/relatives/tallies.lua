-- The tally of the jobs that one poll of a source added. They are no batch, so no index counts them.
-- include jobs/records/record

local tallies = {}
do
  -- Publishes the tally once the batch is whole and all of its jobs have ended.
  local function tally(batch)
    local key = KEY.TALLY .. batch
    local size, open, is_filling = unpack(call("HMGET", key, "size", "open", "is_filling"))
    if is_filling or (tonumber(open) or 0) > 0 then return end
    if (tonumber(size) or 0) > 1 then
      local fields = to_map(call("HGETALL", key))
      fields.kind, fields.at, fields.id = "tally", now_ms, batch
      call("XADD", KEY.EVENTS, "*", from_map(fields))
    end
    call("DEL", key)
  end

  -- What the jobs that end in this script add to a batch's fields; false if it is gone.
  local changes_to = once(function(batch)
    if call("EXISTS", KEY.TALLY .. batch) == 0 then return nil end
    local changes = {}
    at_end["tally " .. batch] = function()
      local totals = {}
      for field, change in pairs(changes) do
        totals[field] = call("HINCRBY", KEY.TALLY .. batch, field, digits(change))
      end
      if totals.open <= 0 then tally(batch) end
    end
    return changes
  end)

  function tallies.count_end(batch, job)
    local changes, state = changes_to(batch), "state:" .. job.state
    if not changes then return end
    changes[state], changes.open = (changes[state] or 0) + 1, (changes.open or 0) - 1
    if job.lt_spent then changes.spent = (changes.spent or 0) + job.lt_spent end
  end

  function tallies.count_stored(batch, stored, is_last)
    local key = KEY.TALLY .. batch
    if stored > 0 then
      call("HINCRBY", key, "size", stored)
      call("HINCRBY", key, "open", stored)
      call("HSET", key, "is_filling", 1)
      -- In case the producer dies before the batch is whole.
      call("PEXPIRE", key, digits(policy.key_retention_ms))
    end
    if is_last then
      call("HDEL", key, "is_filling")
      tally(batch)
    end
  end
end
