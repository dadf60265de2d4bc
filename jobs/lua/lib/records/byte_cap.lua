-- Makes room while the ended jobs take more than `max_ended_bytes`: first by their logs, the oldest
-- first, and then by the jobs themselves. Those of the last minute may not have been read yet.
-- include jobs/records/dropping

local byte_cap = {}
do
  local YOUNGEST_MS = 60000
  local LEAST_BYTES, WITHOUT_MAXMEMORY_BYTES = 1e6, 500e6
  local IN_PLACE_OF_A_LOG = "[This log was dropped to stay within max_ended_bytes.]\n"

  local function taken()
    local bytes = counts.get(KEY.SIZES, sizes.TOTAL)
    for _, state in ipairs(dropping.STATES) do
      bytes = bytes + sizes.PLAIN_BYTES * call("ZCARD", KEY.DROP_ORDER .. state)
    end
    return bytes
  end

  -- Half of what Redis may take, since its allocator and the jobs that wait need room too.
  local function default_limit()
    local info = redis.pcall("INFO", "memory")
    local most = type(info) == "string" and tonumber(info:match("\nmaxmemory:(%d+)")) or 0
    return most > 0 and most / 2 or WITHOUT_MAXMEMORY_BYTES
  end

  local function oldest_of(key)
    local to_us = digits(now_us - YOUNGEST_MS * 1000)
    return unpack(call("ZRANGE", key, "-inf", to_us, "BYSCORE", "LIMIT", 0, 1, "WITHSCORES"))
  end

  -- These two return whether there was one to take.
  local function drop_a_log()
    local id = oldest_of(KEY.LARGE_LOGS)
    if not id then return false end
    call("ZREM", KEY.LARGE_LOGS, id)
    local job = record.load(id)
    if job and not keeping.is_for_person(job) then sizes.replace_log(id, IN_PLACE_OF_A_LOG) end
    return true
  end

  local function let_go_of_a_job()
    local oldest
    for _, state in ipairs(dropping.STATES) do
      local id, at_us = oldest_of(KEY.DROP_ORDER .. state)
      if id and (not oldest or tonumber(at_us) < oldest.at_us) then
        oldest = { id = id, state = state, at_us = tonumber(at_us) }
      end
    end
    if oldest then dropping.let_go_of(oldest.id, oldest.state) end
    return oldest
  end

  -- Returns whether more may have to go.
  function byte_cap.enforce(most)
    if taken() <= LEAST_BYTES then return false end
    local limit = policy.global.max_ended_bytes or default_limit()
    for _ = 1, most do
      if taken() <= limit or not (drop_a_log() or let_go_of_a_job()) then return false end
    end
    return true
  end
end
