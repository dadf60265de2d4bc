#!lua flags=allow-oom
-- One bounded step of erasing what deleted jobs have left in keys that they shared with others.
-- Request  action, and what it takes
-- Reply    where to go on from; false when that action is done
-- replica awaited
-- include jobs/relatives/batches
-- include jobs/money/calls

local PAGE = 500
local COPY_KEPT_MS = 3600000

local actions = {}

local function is_erased(id) return call("HEXISTS", KEY.UNERASED, id) == 1 end

-- Cuts the entries "ID TEXT" of a list down to their ids, so that all others keep their places.
local function blank_entries(key, is_meant)
  local first = request.cursor or 0
  local entries = call("LRANGE", key, first, first + PAGE - 1)
  for i, entry in ipairs(entries) do
    local id = entry:match("^(%S+) ")
    if id and is_meant(id) then call("LSET", key, first + i - 1, id) end
  end
  return #entries == PAGE and first + PAGE
end

-- Takes name.
function actions.rows() return blank_entries(KEY.ROWS .. request.name, is_erased) end

-- Takes name. A batch with no job left goes too, unless it has a budget to remember.
function actions.batch()
  local name = request.name
  local step = call("HSCAN", KEY.LIKENESSES .. name, request.cursor or 0, "COUNT", PAGE)
  for likeness, id in pairs(to_map(step[2])) do
    if is_erased(id) then call("HDEL", KEY.LIKENESSES .. name, likeness) end
  end
  if step[1] ~= "0" then return step[1] end
  local is_in_use = call("EXISTS", batches.members_key(name)) == 1
    or batches.is_filling(name)
    or (shares.describe(batches.scope(name)) or {}).limit
  if not is_in_use then batches.remove(name) end
  return false
end

-- Takes name, that of a provider batch. A call that has ended, or that its job has left, is never
-- sent, so nobody misses its body.
function actions.unsent_calls()
  return blank_entries(KEY.UNSENT_CALLS .. request.name, function(id)
    local paid = calls.find(id)
    return not paid or paid.is_left
  end)
end

-- A hold stays in force, without the words of the job that was turned away.
function actions.holds()
  local step = call("HSCAN", KEY.HOLDS, request.cursor or 0, "COUNT", PAGE)
  for scope, json in pairs(to_map(step[2])) do
    local held = cjson.decode(json)
    local id = (held.by or ""):match("^job (.+)")
    if id and is_erased(id) then
      held.reason = nil
      call("HSET", KEY.HOLDS, scope, cjson.encode(held))
    end
  end
  return step[1] ~= "0" and step[1]
end

-- Redis only marks a stream's entry as deleted, and keeps its bytes for as long as a neighbour's.
-- So a stream is copied, and the copy takes its place. It keeps the figures that a witness reads.
local function take_place_of(stream)
  local copy, info = KEY.REWRITTEN .. stream, to_map(call("XINFO", "STREAM", stream))
  if call("EXISTS", copy) == 0 then call("XADD", copy, "MAXLEN", 0, "0-1", "kind", "") end
  local added, deleted = digits(info["entries-added"]), info["max-deleted-entry-id"]
  call("XSETID", copy, info["last-generated-id"], "ENTRIESADDED", added, "MAXDELETEDID", deleted)
  call("PERSIST", copy)
  call("RENAME", copy, stream)
end

-- Takes ids. A copy that is under way may hold them, so it begins again.
function actions.delete_events()
  call("XDEL", KEY.EVENTS, unpack(request.ids))
  call("UNLINK", KEY.REWRITTEN .. KEY.EVENTS)
  return false
end

function actions.rewrite_events()
  if call("EXISTS", KEY.EVENTS) == 0 then return false end
  local copy = KEY.REWRITTEN .. KEY.EVENTS
  local last = call("XREVRANGE", copy, "+", "-", "COUNT", 1)[1]
  local entries = call("XRANGE", KEY.EVENTS, last and "(" .. last[1] or "-", "+", "COUNT", PAGE)
  for _, entry in ipairs(entries) do
    call("XADD", copy, entry[1], unpack(entry[2]))
  end
  call("PEXPIRE", copy, COPY_KEPT_MS)
  if #entries == PAGE then return true end
  take_place_of(KEY.EVENTS)
  return false
end

-- Takes ids, of the entries that lose their reason. The audit log is short enough for one step.
function actions.rewrite_audit()
  local is_meant = {}
  for _, id in ipairs(request.ids) do
    is_meant[id] = true
  end
  for _, entry in ipairs(call("XRANGE", KEY.AUDIT, "-", "+")) do
    local fields = to_map(entry[2])
    if is_meant[entry[1]] then fields.reason = "" end
    call("XADD", KEY.REWRITTEN .. KEY.AUDIT, entry[1], from_map(fields))
  end
  take_place_of(KEY.AUDIT)
  return false
end

return reply(function() return actions[request.action]() end)
