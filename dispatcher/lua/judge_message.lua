#!lua
-- Give a message a new state, unless someone else has done so since it was read.
-- Request  keys, id, revision, state, is_in_thread; wait_ms while it is open;
--          behind {key, revision, wait_ms}, a message that it sleeps behind; rouses, how many of
--          those that follow it in its thread to look at again;
--          counter, for a verdict to count; row, for a training row to keep;
--          answer ({keys, destinations, name, body}), to queue for the channel's replies
-- Reply    whether it has that state now
-- include store/base

-- The message ahead rouses this one, unless it has just changed.
local function wait_ms()
  local behind = request.behind
  local will_rouse = behind and tonumber(call("HGET", behind.key, "revision")) == behind.revision
  return will_rouse and behind.wait_ms or request.wait_ms
end

return reply(function()
  local keys, id = request.keys, request.id
  local revision, state, keep_ms =
    unpack(call("HMGET", keys.message, "revision", "state", "keep_ms"))
  if tonumber(revision) ~= request.revision then return state == request.state end
  -- An unchanged state keeps its revision, or each pass of a router would make an overrule retry.
  if state ~= request.state then
    call("HSET", keys.message, "state", request.state, "revision", request.revision + 1)
  end

  local place = request.rouses and call("ZSCORE", keys.thread, id)
  if place then
    local after = "(" .. place
    local next_ids =
      call("ZRANGE", keys.thread, after, "+inf", "BYSCORE", "LIMIT", 0, request.rouses)
    for _, next_id in ipairs(next_ids) do
      call("ZADD", keys.due, "XX", "LT", now_ms, next_id)
    end
  end

  if not request.is_in_thread then
    call("ZREM", keys.thread, id)
  elseif not call("ZSCORE", keys.thread, id) then
    call("ZADD", keys.thread, call("INCR", keys.sequence), id)
  end
  if request.wait_ms then
    call("ZADD", keys.due, now_ms + wait_ms(), id)
    call("PERSIST", keys.message)
    call("PERSIST", keys.thread)
  else
    call("ZREM", keys.due, id)
    call("PEXPIRE", keys.message, keep_ms)
    call("PEXPIRE", keys.thread, keep_ms)
  end
  if request.counter then call("HINCRBY", keys.funnel, request.counter, 1) end
  if request.row then call("HSET", keys.labels, id, request.row) end
  if request.answer then
    local replies = request.answer.keys
    call("ZADD", request.answer.destinations, now_ms, request.answer.name)
    call("HSET", replies.messages, id, request.answer.body)
    call("ZADD", replies.due, call("HINCRBY", replies.state, "queued", 1), id)
    call("ZADD", replies.born, now_ms, id)
  end
  return true
end)
