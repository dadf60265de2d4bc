-- Note that a poll begins, and hand over the ledger as it is before the list is read.
-- Request  keys, sources, name, place, poller, interval_ms, force
-- Reply    {bound_to} if the name stands for another list, {known_as} if the list has another
--          name, {skip} if another dispatcher has just polled, {unmigrated} if the
--          ledger cannot be used yet, else {version, entries, empty_since_ms}
-- include jobs/running/setback

return reply(function()
  local keys = request.keys
  local bound = to_map(call("HGETALL", request.sources))
  local bound_to = bound[request.name]
  if bound_to and bound_to ~= "" and bound_to ~= request.place then
    return { bound_to = bound_to }
  end

  local health = to_map(call("HGETALL", keys.health))
  local since_ms = now_ms - (tonumber(health.poll_ms) or 0)
  if not request.force and health.poller ~= request.poller and since_ms < request.interval_ms then
    return { skip = true }
  end

  call("HSETNX", request.sources, request.name, "")
  local poll =
    { poll_ms = digits(now_ms), poller = request.poller, interval_ms = digits(request.interval_ms) }
  call("HSET", keys.health, from_map(poll))
  for name, place in pairs(bound) do
    if place == request.place and name ~= request.name then
      call("HSET", keys.health, "known_as", name)
      return { known_as = name }
    end
  end
  call("HDEL", keys.health, "known_as")
  if call("EXISTS", keys.unmigrated) == 1 then return { unmigrated = true } end
  if call("EXISTS", KEY.SETBACK) == 1 then setback.await_poll(request.name, keys.health) end
  return {
    version = call("GET", keys.version) or "",
    entries = call("HVALS", keys.ledger),
    empty_since_ms = tonumber(health.empty_since_ms),
  }
end)
