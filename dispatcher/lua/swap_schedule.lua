#!lua
-- Replace schedules' states, but for those that another dispatcher has replaced first.
-- Request  swaps, each a list of the name, the old state ("" for none) and the new one
-- replica awaited
-- include store/base

return reply(function()
  for _, swap in ipairs(request.swaps) do
    local name, old, new = unpack(swap)
    if (call("HGET", KEY.SCHEDULES, name) or "") == old then
      call("HSET", KEY.SCHEDULES, name, new)
    end
  end
  return true
end)
