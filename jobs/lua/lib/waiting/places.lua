-- Which line each lane or job stands in, and why. Only `lines.put` changes that.
--
-- A place is the code of a reason, and the scope of the line. A ready lane has none stored, and
-- neither has a job that is in its lane.
-- include store/base

local places = { READY = { code = "ready", scope = "ready" } }
do
  -- Jobs have a hash to themselves, so that going through the lanes never means a million jobs.
  local function hash_of(member) return member:find(" ", 1, true) and KEY.PLACED_JOBS or KEY.PLACED end

  local known = per_run(function(member)
    local stored = call("HGET", hash_of(member), member)
    if not stored then return places.READY end
    local code, scope = stored:match("(%S+) (.+)")
    return code and { code = code, scope = scope } or places.READY
  end)

  function places.of(member) return known[member] end

  function places.save(member, blocker)
    if blocker.scope == places.READY.scope then
      known[member] = places.READY
      call("HDEL", hash_of(member), member)
    else
      known[member] = { code = blocker.code, scope = blocker.scope }
      call("HSET", hash_of(member), member, blocker.code .. " " .. blocker.scope)
    end
  end

  -- One step through the lanes that are not ready: the next cursor, and their names.
  function places.scan_lanes(cursor, count)
    local step, names = call("HSCAN", KEY.PLACED, cursor, "COUNT", count), {}
    for i = 1, #step[2], 2 do
      names[#names + 1] = step[2][i]
    end
    return step[1], names
  end
end
