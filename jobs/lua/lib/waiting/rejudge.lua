-- A new day or a new policy can free any lane. Nothing starts until all that wait for a rule have
-- been judged again, or else the first to be judged would get the new budget.
-- include jobs/waiting/lanes

local rejudge = {}

-- Judges about `most` lanes. Returns whether none is left.
function rejudge.step(most)
  if policy.problem then return true end
  local stamp = budget.today()
    .. " "
    .. policy.revision
    .. " "
    .. (policy.global.extend_at_ms or "")
  local last, cursor = unpack(call("HMGET", KEY.REVIEW, "stamp", "cursor"))
  if last ~= stamp then cursor = "0" end
  if not cursor then return true end

  repeat
    local names
    cursor, names = places.scan_lanes(cursor, most)
    for _, name in ipairs(names) do
      lanes.review(record.lane(name))
    end
    most = most - #names
  until cursor == "0" or most <= 0
  call("HSET", KEY.REVIEW, "stamp", stamp, "cursor", cursor)
  if cursor == "0" then call("HDEL", KEY.REVIEW, "cursor") end
  return cursor == "0"
end

-- Money that came back goes by turn, as on a new day.
function rejudge.again() call("DEL", KEY.REVIEW) end
