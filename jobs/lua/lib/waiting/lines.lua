-- Lines keep waiting work in the order of its turns, so that a claim looks only at their fronts.
--
-- A line's members are lanes, and single jobs that are set aside. Each stands in exactly one line:
-- that of the ready lanes, or that of the scope which keeps it waiting. A scope's line is closed
-- until the scope may have room. Lines only say where to look; the rules decide.
--
-- A line's name is a prefix and its scope. The prefix is the provider, with ".peak" for the lanes
-- that may start in a peak, so a claim passes over all that a peak stops at once. A line is a
-- sorted set of groups, one for each tenant and priority, and a group is sorted by age. So serving
-- a tenant moves one entry, however many accounts it has.
--
-- Only `lines.put` and `lines.open` change who stands where, and which lines are open. A member's
-- own note of where it stands is in waiting/places.lua.
-- include store/absence
-- include jobs/records/record
-- include jobs/waiting/places
-- include jobs/waiting/providers
-- include jobs/waiting/turns

-- These two stand for "no blocker". AHEAD is for the member that a claim takes from the front of a
-- line, which then stays closed until that member has had its turn.
local lines = {
  READY = places.READY,
  AHEAD = { code = "ready", scope = "ready" },
}

-- The scopes that this script has opened, or found to have no lines.
local opened_scopes = per_run()

local function are_opened(scope, ...) return not scope or opened_scopes[scope] and are_opened(...) end

-- Says that these scopes may have room.
function lines.open(...)
  if are_opened(...) then return end
  local scopes, keys = { ... }, { ... }
  for i = 1, #scopes do
    opened_scopes[scopes[i]], keys[i] = true, KEY.SCOPE_LINES .. scopes[i]
  end
  if call("EXISTS", unpack(keys)) == 0 then return end
  for i, scope in ipairs(scopes) do
    for _, prefix in ipairs(call("SMEMBERS", keys[i])) do
      if call("ZADD", KEY.LINES .. prefix, "XX", "CH", "0", scope) == 1 then wake_workers() end
    end
  end
end

do
  local READY = lines.READY.scope
  -- For what can end without anyone opening the line.
  local RECHECK_US = 10000000
  local NONE = {}

  local ready_keys = cached(function(prefix) return KEY.LINE .. prefix .. " " .. READY end)
  local function key_of(prefix, scope)
    return scope == READY and ready_keys[prefix] or KEY.LINE .. prefix .. " " .. scope
  end

  -- A group is named like a lane, so that it can be ranked like one.
  local function group_of(lane) return lane.provider .. ".-." .. lane.tenant .. "." .. lane.priority end

  function lines.prefixes(provider) return provider, provider .. ".peak" end

  -- A member is a lane's name, or "ID LANE" for a job. Gives the lane, and the job's id.
  function lines.parse(member)
    local space = member:find(" ", 1, true)
    if not space then return record.lane(member) end
    return record.lane(member:sub(space + 1)), member:sub(1, space - 1)
  end

  -- A claim comes by for every job that it takes, and mostly there is nothing but one ready lane.
  -- So these remember whether a prefix may have other lines, and the member that is alone in a
  -- line.
  local may_have_scopes = per_run(
    function(prefix) return not absent[KEY.LINES .. prefix] and look_for(KEY.LINES .. prefix) end
  )
  local alone_in = per_run()

  -- The new place of a member that is alone matters to nobody until it has company.
  local function forget_alone(key)
    local alone = alone_in[key]
    alone_in[key] = nil
    if not alone or alone.seq == alone.stored then return end
    call("ZADD", key .. " " .. alone.group, digits(alone.seq), alone.member)
  end

  local function write_alone()
    for key in pairs(alone_in) do
      forget_alone(key)
    end
  end

  -- Returns whether the member was there already.
  local function add(scope, lane, member, seq)
    local prefix = lane.line_prefix
    local key = key_of(prefix, scope)
    local alone = alone_in[key]
    if alone and alone.member == member then
      alone.seq, at_end.alone = seq, write_alone
      return true
    end
    forget_alone(key)
    local group = group_of(lane)
    if call("ZADD", key .. " " .. group, digits(seq), member) == 0 then return true end
    absent[key] = nil
    turns.join(lane)
    call("ZADD", key, "NX", digits(turns.rank(lane)), group)
    providers.note_in_use(lane.provider)
    if scope == READY then return end
    may_have_scopes[prefix], opened_scopes[scope], absent[KEY.LINES .. prefix] = true, nil, nil
    call("ZADD", KEY.LINES .. prefix, "NX", "0", scope)
    call("SADD", KEY.SCOPE_LINES .. scope, prefix)
    if member ~= lane.name then call("SADD", KEY.ASIDES, scope) end
  end

  local function forget_line(prefix, scope)
    call("ZREM", KEY.LINES .. prefix, scope)
    call("SREM", KEY.SCOPE_LINES .. scope, prefix)
    if call("EXISTS", KEY.SCOPE_LINES .. scope) == 0 then call("SREM", KEY.ASIDES, scope) end
  end

  -- Returns whether the member was there.
  local function remove(scope, lane, member)
    local prefix, group = lane.line_prefix, group_of(lane)
    local key = key_of(prefix, scope)
    forget_alone(key)
    if call("ZREM", key .. " " .. group, member) == 0 then return false end
    if call("EXISTS", key .. " " .. group) == 1 then return true end
    call("ZREM", key, group)
    if scope ~= READY and call("EXISTS", key) == 0 then forget_line(prefix, scope) end
    return true
  end

  -- The member at the front, and its place in line. It mends what is stale on the way, as a
  -- group's rank is once its tenant was served. Ranks only grow, so mending the first is enough.
  function lines.first(prefix, scope)
    local key = key_of(prefix, scope)
    local alone = alone_in[key]
    if alone then return alone.member, alone.seq end
    while true do
      local group, rank, rival = unpack(call("ZRANGE", key, "0", "1", "WITHSCORES"))
      if not group then
        if scope ~= READY then forget_line(prefix, scope) end
        return nil
      end
      local present = rival and turns.rank(record.lane(group))
      if rival and tonumber(rank) < present then
        call("ZADD", key, digits(present), group)
      else
        local member, seq, second =
          unpack(call("ZRANGE", key .. " " .. group, "0", rival and "0" or "1", "WITHSCORES"))
        if not member then
          call("ZREM", key, group)
        elseif places.of(member).scope ~= scope then
          call("ZREM", key .. " " .. group, member)
        else
          seq = tonumber(seq)
          if not (rival or second) then
            alone_in[key] = { group = group, member = member, seq = seq, stored = seq }
          end
          return member, seq
        end
      end
    end
  end

  local function close(prefix, scope, wait_us)
    opened_scopes[scope] = nil
    call("ZADD", KEY.LINES .. prefix, "XX", wait_us and digits(now_us + wait_us) or "inf", scope)
  end

  -- Whoever ends a pause or gives back a slot opens the line, so those need no time of their own.
  -- Neither does a spent budget, which waiting/rejudge.lua sees to.
  local function closed_for_us(blocker)
    local code = blocker.code
    local is_watched = code == "paused"
      or code == "concurrency"
      or (code == "budget" and blocker.cause ~= "reserved")
    return blocker.wait_us or not is_watched and RECHECK_US
  end

  -- A lane that was sent ahead has had its turn, or has lost it.
  local function open_behind(lane)
    if not may_have_scopes[lane.line_prefix] then return end
    local key = KEY.LINES .. lane.line_prefix
    call("ZADD", key, "XX", "0", lane.account_scope, "0", lane.tenant_scope)
  end

  -- Stands a member in the line of its blocker's scope, at the place `seq`. Without a place it
  -- stands in none: it is an empty lane, or a job that is set aside no longer.
  function lines.put(member, blocker, seq)
    local lane, id = lines.parse(member)
    local before, scope = places.of(member), blocker.scope
    local stays = seq and before.scope == scope
    local was_in_line = not stays and remove(before.scope, lane, member)
    if before.scope ~= scope or before.code ~= blocker.code then places.save(member, blocker) end
    was_in_line = seq and add(scope, lane, member, seq) or was_in_line
    if was_in_line and before == lines.READY then open_behind(lane) end

    if blocker == lines.AHEAD then return close(lane.line_prefix, before.scope, RECHECK_US) end
    if scope == READY then return end
    -- What has no room for one job may have some for those before it.
    local is_own = id or blocker.cause == "reserved"
    if not is_own or (stays and lines.first(lane.line_prefix, scope) == member) then
      close(lane.line_prefix, scope, closed_for_us(blocker))
    end
  end

  -- As `put`, for a ready lane that stays so under a new head.
  function lines.move_ready(lane, seq)
    if add(READY, lane, lane.name, seq) then open_behind(lane) end
  end

  function lines.exist_at(prefix)
    local ready, others = key_of(prefix, READY), KEY.LINES .. prefix
    return not (absent[ready] and absent[others]) and look_for(ready, others)
  end

  -- What a provider lacks as long as all of its lanes are ready, and none may start in a peak.
  function lines.rare_keys(provider)
    local plain, exempt = lines.prefixes(provider)
    return KEY.LINES .. plain, KEY.LINES .. exempt, key_of(exempt, READY)
  end

  -- The scopes whose lines are open.
  function lines.open_at(prefix, most)
    if not may_have_scopes[prefix] then return NONE end
    return call("ZRANGE", KEY.LINES .. prefix, "0", digits(now_us), "BYSCORE", "LIMIT", "0", most)
  end

  -- How long until a closed line opens by itself; nil if none does.
  function lines.next_opening_us(prefix)
    if not may_have_scopes[prefix] then return nil end
    local key, after = KEY.LINES .. prefix, "(" .. digits(now_us)
    local at_us = call("ZRANGE", key, after, "(inf", "BYSCORE", "LIMIT", "0", "1", "WITHSCORES")[2]
    return at_us and at_us - now_us
  end

  -- Whether a claim can find the member where it is said to stand.
  function lines.has(member)
    local lane, scope = lines.parse(member), places.of(member).scope
    local key, group = key_of(lane.line_prefix, scope), group_of(lane)
    if not (call("ZSCORE", key, group) and call("ZSCORE", key .. " " .. group, member)) then
      return false
    end
    return scope == READY
      or call("ZSCORE", KEY.LINES .. lane.line_prefix, scope)
        and call("SISMEMBER", KEY.SCOPE_LINES .. scope, lane.line_prefix) == 1
  end

  -- For those who may not write, and so cannot mend ranks. Offers members to `accept` until one
  -- is accepted that nothing further back can go before, or a few of a few groups have been
  -- offered.
  function lines.offer_front(prefix, scope, few, accept)
    local key = key_of(prefix, scope)
    local groups = call("ZRANGE", key, 0, few - 1, "WITHSCORES")
    for i = 1, #groups, 2 do
      local is_accepted = false
      for _, member in ipairs(call("ZRANGE", key .. " " .. groups[i], 0, few - 1)) do
        is_accepted = is_accepted or accept(member)
      end
      if is_accepted and tonumber(groups[i + 1]) >= turns.rank(record.lane(groups[i])) then
        return
      end
    end
  end

  -- At most `few` members from the fronts of a scope's lines.
  function lines.some(scope, few)
    local members = {}
    local function accept(member)
      if #members < few and places.of(member).scope == scope then table.insert(members, member) end
      return #members == few
    end
    for _, prefix in ipairs(call("SRANDMEMBER", KEY.SCOPE_LINES .. scope, few)) do
      if #members < few then lines.offer_front(prefix, scope, few, accept) end
    end
    return members
  end

  -- A few of the scopes for which jobs are set aside, picked by chance.
  function lines.some_scopes_of_jobs(few) return call("SRANDMEMBER", KEY.ASIDES, few) end
end
