#!lua
-- Run a few commands, if this migration is still the one in charge.
-- Request  commands, each a list of words. A RENAME of a key that is gone has been done before.
-- include store/base

return reply(function()
  for _, command in ipairs(request.commands) do
    if command[1] ~= "RENAME" or call("EXISTS", command[2]) == 1 then call(unpack(command)) end
  end
  return true
end)
