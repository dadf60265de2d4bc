#!lua flags=allow-oom
-- One step of checking a group of counters against what they count. It writes only to repair.
--
-- A count that fits in one step is exact however busy the fleet is. A longer one is believed only
-- if nothing has moved between its first step and its last, which is also the one that repairs.
--
-- Request  group; most, the records to read; progress, from the step before; repair and by
-- Reply    progress; or is_busy; or wrong: {key, field, stored, true value} for each
-- include jobs/records/recounting

local STATES = { "waiting", "running", "tracking", "succeeded", "failed", "canceled", "expired" }
local group = true_counts.GROUPS[request.group]()

-- Changes with any job or call that comes, goes or moves, and with any charge or decision.
local function stamp()
  local audited = call("XREVRANGE", KEY.AUDIT, "+", "-", "COUNT", 1)[1]
  local parts =
    { call("GET", KEY.SEQ), call("HLEN", KEY.CALLS), audited and audited[1] or "", #group }
  local keys = { KEY.ACTIVE, KEY.RESERVED, KEY.IN_FLIGHT }
  for _, state in ipairs(STATES) do
    parts[#parts + 1] = call("ZCARD", record.index(state))
  end
  for _, provider in ipairs(call("SMEMBERS", KEY.PROVIDERS)) do
    table.insert(keys, KEY.STATS .. provider)
    table.insert(keys, KEY.BACKLOG .. provider)
  end
  for _, key in ipairs(keys) do
    parts[#parts + 1] = call("HGETALL", key)
  end
  return redis.sha1hex(budget.today() .. cjson.encode(parts))
end

-- Returns how many members it read. At the source's end, the cursor is "0" again.
local function read_page(source, progress, most)
  if source.hash then
    local cursor, flat = unpack(call("HSCAN", source.hash, progress.cursor, "COUNT", most))
    for i = 1, #flat, 2 do
      source.count(progress.totals, flat[i], flat[i + 1])
    end
    progress.cursor = cursor
    return #flat / 2
  end
  local members = call("ZRANGE", source.set, progress.seen, progress.seen + most - 1)
  for _, member in ipairs(members) do
    source.count(progress.totals, member)
  end
  progress.cursor = #members == most and "more" or "0"
  return #members
end

local function advance(progress)
  local room = request.most
  while room > 0 and group[progress.source] do
    local source = group[progress.source]
    local read = read_page(source, progress, room)
    room, progress.seen = room - read, progress.seen + read
    if progress.cursor == "0" then
      -- A scan of a hash that Redis is resizing may give a member twice.
      if source.hash and progress.seen ~= call("HLEN", source.hash) then progress.is_off = true end
      progress.source, progress.seen = progress.source + 1, 0
    end
  end
end

local function find_wrong(totals)
  local wrong, is_whole = {}, {}
  for _, key in ipairs(group.keys) do
    totals[key], is_whole[key] = totals[key] or {}, true
  end
  for key, field in pairs(group.fields or {}) do
    totals[key] = totals[key] or { [field] = 0 }
  end
  for key, fields in pairs(totals) do
    if is_whole[key] or not group.has_other_fields then
      for _, field in ipairs(call("HKEYS", key)) do
        fields[field] = fields[field] or 0
      end
    end
    for field, amount in pairs(fields) do
      local stored = call("HGET", key, field) or "0"
      local is_more = group.is_least and (tonumber(stored) or 0) > amount
      if stored ~= digits(amount) and not is_more then
        wrong[#wrong + 1] = { key, field, stored, digits(amount) }
      end
    end
  end
  return wrong
end

local function mend(key, field, stored, amount)
  if amount == "0" then
    call("HDEL", key, field)
  else
    call("HSET", key, field, amount)
  end
  if group.is_least then call("PEXPIRE", key, budget.KEPT_MS, "NX") end
  audit("repair", "global", request.by, key .. " " .. field .. ": " .. stored .. " -> " .. amount)
end

return reply(function()
  local progress = request.progress or { source = 1, cursor = "0", seen = 0, totals = {} }
  local now = request.progress and stamp()
  if now and now ~= progress.stamp then return { is_busy = true } end
  advance(progress)
  if progress.is_off then return { is_busy = true } end
  if group[progress.source] then
    progress.stamp = now or stamp()
    return { progress = progress }
  end

  local wrong = find_wrong(progress.totals)
  for _, found in ipairs(request.repair and wrong or {}) do
    mend(unpack(found))
    wake_workers()
  end
  return { wrong = wrong }
end)
