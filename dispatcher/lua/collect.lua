-- Queue a destination's messages for a run of events. Events that were collected before are passed
-- over, so two dispatchers queue each message once.
-- Request  keys, destinations, name, messages ({id, body, at_ms, is_event}, oldest first),
--          through (an event)
-- include store/base

local function parts(event_id)
  local ms, sequence = string.match(event_id, "(%d+)-(%d+)")
  return tonumber(ms), tonumber(sequence)
end

local function is_after(event_id, other)
  local ms, sequence = parts(event_id)
  local other_ms, other_sequence = parts(other)
  return ms > other_ms or (ms == other_ms and sequence > other_sequence)
end

return reply(function()
  local keys = request.keys
  local collected = call("HGET", keys.state, "collected") or "0-0"
  call("ZADD", request.destinations, now_ms, request.name)
  for _, message in ipairs(request.messages) do
    -- Its job may have been deleted since the event was read.
    local is_erased = message.is_event and not call("XRANGE", KEY.EVENTS, message.id, message.id)[1]
    if is_after(message.id, collected) and not is_erased then
      call("HSET", keys.messages, message.id, message.body)
      -- A count is lower than any time, so new messages go before retries, in the events' order.
      call("ZADD", keys.due, call("HINCRBY", keys.state, "queued", 1), message.id)
      call("ZADD", keys.born, message.at_ms, message.id)
    end
  end
  if is_after(request.through, collected) then
    call("HSET", keys.state, "collected", request.through)
  end
  return true
end)
