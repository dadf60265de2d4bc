-- A new day or a new policy can free any lane. Nothing starts until all that wait for a rule have
-- been judged again, or else the first to be judged would get the new budget.
-- include jobs/waiting/lanes

local review = {}

-- Judges about `most` lanes. Returns whether none is left.
function review.step(most)
  if policy.problem then return true end
  local format = tostring(stored_format)
  local stamp = budget.today()
    .. " "
    .. policy.revision
    .. " "
    .. (policy.global.extend_at_ms or "")
  local last = call("HMGET", KEY.REVIEW, "stamp", "format", "part", "cursor")
  local part, cursor = tonumber(last[3]), last[4]
  if last[1] ~= stamp or (last[2] ~= format and not part) then
    part, cursor = 1, "0"
  end
  if not part then return true end

  -- What an earlier format stored is in no line yet, so then every lane is judged.
  local parts = last[2] == format and { { "HSCAN", KEY.BLOCKED }, { "HSCAN", KEY.PLACED } }
    or { { "ZSCAN", KEY.LANES } }
  while parts[part] and most > 0 do
    local page = call(parts[part][1], parts[part][2], cursor, "COUNT", most)
    for i = 1, #page[2], 2 do
      lanes.review(record.lane(page[2][i]))
    end
    cursor, most = page[1], most - #page[2] / 2
    if cursor == "0" then part = part + 1 end
  end
  if parts[part] then
    call("HSET", KEY.REVIEW, "stamp", stamp, "part", part, "cursor", cursor)
    return false
  end
  call("DEL", KEY.REVIEW)
  call("HSET", KEY.REVIEW, "stamp", stamp, "format", format)
  return true
end
