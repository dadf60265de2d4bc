-- Lines keep waiting work in the order of its turns, so that a claim looks only at their fronts.
--
-- A desk is the lanes of a provider that the peak rule treats alike. It has a line of ready lanes,
-- and one for each scope that keeps lanes or single jobs waiting. Such a line is closed until its
-- scope may have room. A line is a sorted set of groups, one for each tenant and priority, and a
-- group is sorted by age. So serving a tenant moves one entry, however many accounts it has.
--
-- Lines only say where to look; the rules decide. Workers of the first format do not keep them.
-- include jobs/records/record
-- include jobs/waiting/turns

local lines = { READY = "ready", ARE_PARTIAL = (stored_format or FORMAT) < 2 }
on_first_use(lines, function()
  -- For what can end without anyone opening the line.
  local RECHECK_US = 10000000

  function lines.desk(provider, allow_peak) return provider .. (allow_peak and ".peak" or "") end

  local function desk_of(lane) return lines.desk(lane.provider, lane.allow_peak) end
  local function key_of(desk, scope) return KEY.LINE .. desk .. " " .. scope end
  -- A group is named like a lane, so that it can be ranked like one.
  local function group_of(lane) return lane.provider .. ".-." .. lane.tenant .. "." .. lane.priority end

  -- A claim comes by for every job that it takes, and most desks have nothing but one ready lane.
  -- So these remember whether a desk may have other lines, and the member that is alone in a line.
  local may_have_scopes, has_scopes = once(
    function(desk) return call("EXISTS", KEY.LINES .. desk) == 1 end
  )
  local alone_in = {}

  function lines.exist_at(desk)
    return call("EXISTS", key_of(desk, lines.READY), KEY.LINES .. desk) > 0
  end

  function lines.has_any(provider)
    return lines.exist_at(lines.desk(provider)) or lines.exist_at(lines.desk(provider, true))
  end

  -- A member is a lane's name, or a job's id with it.
  function lines.add(scope, lane, member, seq)
    local desk, group = desk_of(lane), group_of(lane)
    local key = key_of(desk, scope)
    local alone = alone_in[key]
    if alone and alone.member == member then alone.seq = seq end
    if call("ZADD", key .. " " .. group, digits(seq), member) == 0 then return end
    alone_in[key] = nil
    turns.join(lane)
    if call("ZADD", key, "NX", digits(turns.rank(lane)), group) == 0 then return end
    call("SADD", KEY.IN_USE, lane.provider)
    if scope == lines.READY then return end
    has_scopes[desk] = true
    call("ZADD", KEY.LINES .. desk, "NX", "0", scope)
    call("SADD", KEY.DESKS .. scope, desk)
  end

  function lines.remove(scope, lane, member)
    local desk, group = desk_of(lane), group_of(lane)
    local key = key_of(desk, scope)
    if call("ZREM", key .. " " .. group, member) == 0 then return end
    alone_in[key] = nil
    if call("EXISTS", key .. " " .. group) == 1 then return end
    call("ZREM", key, group)
    if scope == lines.READY or call("EXISTS", key) == 1 then return end
    call("ZREM", KEY.LINES .. desk, scope)
    call("SREM", KEY.DESKS .. scope, desk)
  end

  -- The member at the front, and the place in line that it was added with. A group's rank is stale
  -- if its tenant was served since; it only ever grows, so mending the first is enough.
  function lines.first(desk, scope)
    local key = key_of(desk, scope)
    local alone = alone_in[key]
    if alone then return alone.member, alone.seq end
    while true do
      local group, rank, rival = unpack(call("ZRANGE", key, "0", "1", "WITHSCORES"))
      if not group then return nil end
      local present = rival and turns.rank(record.lane(group))
      if rival and tonumber(rank) < present then
        call("ZADD", key, digits(present), group)
      else
        local member, seq, second =
          unpack(call("ZRANGE", key .. " " .. group, "0", rival and "0" or "1", "WITHSCORES"))
        seq = tonumber(seq)
        if member and not (rival or second) then alone_in[key] = { member = member, seq = seq } end
        if member then return member, seq end
        call("ZREM", key, group)
      end
    end
  end

  -- For those who may not write, and so cannot mend ranks. Offers members to `accept` until one is
  -- accepted that nothing further back can go before, or a few of a few groups have been offered.
  function lines.offer_front(desk, scope, few, accept)
    local key = key_of(desk, scope)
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

  -- Whoever ends a pause or gives back a slot opens the line, so those need no time of their own.
  function lines.close(lane, scope, blocker)
    local is_watched = blocker and (blocker.code == "paused" or blocker.code == "concurrency")
    local wait_us = blocker and blocker.wait_us or not is_watched and RECHECK_US
    local until_us = wait_us and digits(now_us + wait_us) or "inf"
    call("ZADD", KEY.LINES .. desk_of(lane), "XX", until_us, scope)
  end

  function lines.open(scope)
    for _, desk in ipairs(call("SMEMBERS", KEY.DESKS .. scope)) do
      if call("ZADD", KEY.LINES .. desk, "XX", "CH", "0", scope) == 1 then wake_workers() end
    end
  end

  -- A line that has sent a lane ahead stays closed until that lane has had its turn.
  function lines.open_behind(lane)
    local desk = desk_of(lane)
    if not may_have_scopes(desk) then return end
    call("ZADD", KEY.LINES .. desk, "XX", "0", lane.account_scope, "0", lane.tenant_scope)
  end

  function lines.open_at(desk, most)
    if not may_have_scopes(desk) then return {} end
    return call("ZRANGE", KEY.LINES .. desk, "0", digits(now_us), "BYSCORE", "LIMIT", "0", most)
  end

  -- How long until a closed line opens by itself; nil if none does.
  function lines.next_opening_us(desk)
    local key, after = KEY.LINES .. desk, "(" .. digits(now_us)
    local at_us = call("ZRANGE", key, after, "(inf", "BYSCORE", "LIMIT", "0", "1", "WITHSCORES")[2]
    return at_us and at_us - now_us
  end
end)
