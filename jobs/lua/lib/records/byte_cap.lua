-- Drops the oldest ended jobs while all of them take more than `max_ended_bytes`.
-- A job that waits for a person stays, and so does one whose result may not have been read yet.
-- include jobs/running/ending

local byte_cap = {}
on_first_use(byte_cap, function()
  local ENDED = { "succeeded", "failed", "canceled", "expired" }
  local YOUNGEST_MS = 60000

  local function taken()
    local bytes = counts.get(KEY.SIZES, sizes.TOTAL)
    for _, ended in ipairs(ENDED) do
      bytes = bytes + sizes.PLAIN_BYTES * call("ZCARD", record.index(ended))
    end
    return bytes
  end

  local function oldest(from_us)
    local found, to_us = nil, digits(now_us - YOUNGEST_MS * 1000)
    for _, ended in ipairs(ENDED) do
      local index = record.index(ended)
      local page = call("ZRANGE", index, from_us, to_us, "BYSCORE", "LIMIT", 0, 1, "WITHSCORES")
      if page[1] and (not found or tonumber(page[2]) < tonumber(found)) then found = page[2] end
    end
    return found
  end

  -- `state` keeps the place past the jobs that stay. Returns how many jobs were looked at.
  function byte_cap.enforce(state, most)
    local limit, seen = policy.global.max_ended_bytes, 0
    while limit and seen < most and taken() > limit do
      local at_us = oldest(state.kept_cursor or "-inf")
      if not at_us then break end
      -- Jobs that ended in one script share a score, so they go together.
      for _, ended in ipairs(ENDED) do
        local index = record.index(ended)
        for _, id in ipairs(call("ZRANGE", index, at_us, at_us, "BYSCORE")) do
          local job = record.load(id)
          seen = seen + 1
          if not (job and (job.lt_needs_person or branches.awaits_person(job))) then
            call("ZREM", index, id)
            sizes.forget(id)
            if job and job.state == ended and not job.lane.is_stock then ending.delete(job) end
          end
        end
      end
      state.kept_cursor = "(" .. at_us
    end
    return seen
  end
end)
