-- Writes that each of several jobs makes to one key, such as an index, sent as one command.
--
-- Only a script that asks for it gathers. There, every write to such a key must come through here,
-- which keeps their order, and whoever reads the key calls `gathered.flush` first.
-- include store/base

local gathered = {}
do
  -- Lua cannot pass many thousands of arguments.
  local MOST_ARGUMENTS = 1000
  local MOST_SPARE = 30
  local is_gathering
  -- Key -> a command and its arguments, which end at the index `last`.
  local pending = per_run()
  -- Growing a list takes longer than filling it, so those that were sent are used again.
  local spare = {}
  at_start(function() is_gathering = false end)

  local function take(key)
    local command = pending[key]
    pending[key], spare[#spare + 1] = nil, #spare < MOST_SPARE and command or nil
    return unpack(command, 1, command.last)
  end

  -- A key that was overwritten with something else must not cost the others their writes.
  function gathered.flush()
    local failed
    for key, command in pairs(pending) do
      if type(redis.pcall(take(key))) == "table" then failed = command end
    end
    if failed then call(unpack(failed, 1, failed.last)) end
  end

  function gathered.flush_key(key)
    if pending[key] then call(take(key)) end
  end

  function gathered.begin() is_gathering = true end

  -- For a command that takes any number of members, or of pairs such as a score and a member.
  function gathered.write(name, key, first, second)
    local command = pending[key]
    if command and command[1] == name and command.last < MOST_ARGUMENTS then
      local last = command.last + 1
      command[last] = first
      if second then
        last = last + 1
        command[last] = second
      end
      command.last = last
    elseif is_gathering then
      if command then call(take(key)) end
      command = table.remove(spare) or {}
      command[1], command[2], command[3], command[4] = name, key, first, second or false
      pending[key], command.last, at_end.gathered = command, second and 4 or 3, gathered.flush
    elseif second then
      call(name, key, first, second)
    else
      call(name, key, first)
    end
  end
end
