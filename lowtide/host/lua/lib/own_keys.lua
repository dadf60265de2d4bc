-- The names of lowtide's keys and RQ's, as a set.
-- include store/base

local function own_keys()
  local found, cursor = {}, "0"
  repeat
    local step = call("SCAN", cursor, "COUNT", "10000")
    for _, key in ipairs(step[2]) do
      if key:find("^lowtide:") or key:sub(1, #RQ_PREFIX + 1) == RQ_PREFIX .. ":" then
        found[key] = true
      end
    end
    cursor = step[1]
  until cursor == "0"
  return found
end
