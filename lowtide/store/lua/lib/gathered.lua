-- Writes that each of several jobs makes to one key, such as an index, sent as one command.
--
-- Only a script that asks for it gathers. There, every write to such a key must come through here,
-- which keeps their order, and whoever reads the key calls `gathered.flush` first.
-- include store/base

local gathered = {}
do
  -- Lua cannot pass many thousands of arguments.
  local MOST_ARGUMENTS = 1000
  local pending -- key -> its command and arguments, once gathering has begun
  at_start(function() pending = nil end)

  -- A key that was overwritten with something else must not cost the others their writes.
  function gathered.flush()
    local failed
    for key, command in pairs(pending or {}) do
      pending[key] = nil
      if type(redis.pcall(unpack(command))) == "table" then failed = command end
    end
    if failed then call(unpack(failed)) end
  end

  function gathered.begin()
    pending, at_end.gathered = pending or {}, gathered.flush
  end

  -- For a command that takes any number of members, or of pairs such as a score and a member.
  function gathered.write(name, key, first, second)
    if not pending then
      if second then return call(name, key, first, second) end
      return call(name, key, first)
    end
    local command = pending[key]
    local count = command and #command
    if command and command[1] == name and count < MOST_ARGUMENTS then
      command[count + 1] = first
      if second then command[count + 2] = second end
      return
    end
    pending[key] = second and { name, key, first, second } or { name, key, first }
    if command then call(unpack(command)) end
  end
end
