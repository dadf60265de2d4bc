-- The tracked jobs of each provider, by when they are polled next.
-- include store/absence

local polls = {}

function polls.key(provider) return KEY.POLLS .. provider end

do
  function polls.schedule(provider, id, at_ms)
    absent[polls.key(provider)] = nil
    call("ZADD", polls.key(provider), digits(at_ms), id)
  end

  -- Unless it is being polled at this moment.
  function polls.hasten(provider, id) call("ZADD", polls.key(provider), "XX", digits(now_ms), id) end

  function polls.remove(provider, id) call("ZREM", polls.key(provider), id) end

  -- The id of the job whose poll is next, and when that is due.
  function polls.first(provider)
    local id, at_ms = unpack(call("ZRANGE", polls.key(provider), "0", "0", "WITHSCORES"))
    return id, tonumber(at_ms)
  end
end
