#!lua flags=allow-oom
-- Put another message in the place of a stored one, unless that has expired meanwhile.
-- Request  key, message
-- include store/base

return reply(function()
  if call("EXISTS", request.key) == 1 then call("HSET", request.key, "message", request.message) end
  return true
end)
