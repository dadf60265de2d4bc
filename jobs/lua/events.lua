-- The stream from which receipts are delivered, and the tallies of batches.
-- include jobs/record

local events = { KEY = "lowtide:events", CURSORS = "lowtide:events:cursors" }
do
  local KEPT_MS = 7 * 86400000
  -- An event outlives its job's record, so it carries all that a receipt says.
  local FIELDS_OF = {
    started = { "origin", "description", "lt_attempts", "lt_origin" },
    ended = {
      "origin",
      "description",
      "lt_attempts",
      "lt_origin",
      "lt_state",
      "lt_handler",
      "lt_summary",
      "lt_error",
      "lt_started",
      "lt_ended",
      "lt_spent",
      "lt_needs_person",
      "lt_corrects",
      "lt_details",
    },
  }

  function events.publish(kind, job)
    local fields = { "kind", kind, "at", digits(now_ms), "id", job.id }
    for _, field in ipairs(FIELDS_OF[kind]) do
      if job[field] then add_pair(fields, field, job[field]) end
    end
    call("XADD", events.KEY, "*", unpack(fields))
  end

  function events.batch_key(batch) return "lowtide:batch:" .. batch end

  -- Publishes the tally once the batch is whole and all of its jobs have ended.
  function events.tally(batch)
    local key = events.batch_key(batch)
    local size, open, is_filling = unpack(call("HMGET", key, "size", "open", "is_filling"))
    if is_filling or (tonumber(open) or 0) > 0 then return end
    if (tonumber(size) or 0) > 1 then
      local tally = to_map(call("HGETALL", key))
      tally.kind, tally.at, tally.id = "tally", now_ms, batch
      call("XADD", events.KEY, "*", from_map(tally))
    end
    call("DEL", key)
  end

  -- What the jobs that end in this script add to a batch's fields; false if it is gone.
  local changes_to = once(function(batch)
    if call("EXISTS", events.batch_key(batch)) == 0 then return nil end
    local changes = {}
    at_end["batch " .. batch] = function()
      for field, change in pairs(changes) do
        call("HINCRBY", events.batch_key(batch), field, digits(change))
      end
      events.tally(batch)
    end
    return changes
  end)

  function events.count_end(batch, job)
    local changes, state = changes_to(batch), "state:" .. job.state
    if not changes then return end
    changes[state], changes.open = (changes[state] or 0) + 1, (changes.open or 0) - 1
    if job.lt_spent then changes.spent = (changes.spent or 0) + job.lt_spent end
  end

  -- Drops events after seven days, or sooner if they are many and every cursor has passed them.
  function events.trim(most_kept)
    local real_now_ms = call("TIME")[1] * 1000 -- stream ids never follow a test's clock
    local expired_ms = digits(real_now_ms - KEPT_MS)
    if call("XRANGE", events.KEY, "-", expired_ms, "COUNT", 1)[1] then
      call("XTRIM", events.KEY, "MINID", "~", expired_ms, "LIMIT", 5000)
    end
    local excess = call("XLEN", events.KEY) - most_kept
    if excess < 100 then return end
    local slowest_ms = real_now_ms + 1000
    for _, position in ipairs(call("HVALS", events.CURSORS)) do
      slowest_ms = math.min(slowest_ms, tonumber(position:match("^%d+")) or 0)
    end
    call("XTRIM", events.KEY, "MINID", "~", digits(slowest_ms), "LIMIT", math.min(excess, 5000))
  end
end
