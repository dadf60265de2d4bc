-- Who goes first: higher priority; then the tenant whose turn it is; then the older job.
-- include store/base

local turns = {}
do
  -- Priority outweighs any turn, and both fit in the 53 bits of a score.
  local PRIORITY_WEIGHT = 2 ^ 42

  -- The tenant that a provider served longest ago goes next; a new one joins at the back.
  local fields = cached(function(lane) return lane.provider .. ":" .. lane.tenant end)
  local known = per_run(function(field) return tonumber(call("HGET", KEY.TURNS, field)) end)

  local latest
  at_start(function() latest = nil end)

  function turns.send_to_back(lane)
    local field = fields[lane]
    if not latest then
      local stored = call("HMGET", KEY.TURNS, "latest", field)
      latest, known[field] = tonumber(stored[1]) or 0, tonumber(stored[2]) or false
    end
    if known[field] == latest then return end
    latest = latest + 1
    known[field] = latest
    call("HSET", KEY.TURNS, "latest", digits(latest), field, digits(latest))
  end

  function turns.join(lane)
    if not known[fields[lane]] then turns.send_to_back(lane) end
  end

  function turns.forget(lane)
    call("HDEL", KEY.TURNS, fields[lane])
    known[fields[lane]] = false
  end

  function turns.rank(lane) return (known[fields[lane]] or 0) - lane.priority * PRIORITY_WEIGHT end

  function turns.goes_before(job, other)
    local a, b = job.lane, other.lane
    if a.priority ~= b.priority then return a.priority > b.priority end
    if a.tenant ~= b.tenant then return turns.rank(a) <= turns.rank(b) end
    return (job.lt_seq or now_us) <= (other.lt_seq or now_us)
  end
end
