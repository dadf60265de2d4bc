-- What each counter should be, worked out from the records that it counts.
--
-- A group of counters lists its sources. A source has a key, and `count`, which is handed each of
-- its members (a hash's with their values) and adds to `totals`: key -> field -> amount.
-- include jobs/records/sizes
-- include jobs/waiting/waiting

local true_counts = { GROUPS = {} }
do
  local GROUPS = true_counts.GROUPS
  local OPEN = { "waiting", "running", "tracking" }

  local function add(totals, key, field, amount)
    totals[key] = totals[key] or {}
    if amount ~= 0 then totals[key][field] = (totals[key][field] or 0) + amount end
  end

  local function add_money(totals, key, who, amount)
    add(totals, key, "provider:" .. who.provider, amount)
    add(totals, key, "tenant:" .. who.tenant, amount)
  end

  -- Nil if it is damaged.
  function true_counts.decode(json, needed)
    local _, value = pcall(cjson.decode, json)
    return type(value) == "table" and type(value[needed]) == "table" and value or nil
  end

  local function count_reservation(totals, _, json)
    local reservation = true_counts.decode(json, "demand")
    if not reservation then return end
    local lane, demand = record.lane(reservation.lane), reservation.demand
    local scopes =
      { lane.provider_scope, lane.account_scope, lane.tenant_scope, unpack(demand.locks) }
    if reservation.is_tracked then table.insert(scopes, "tracking:" .. lane.provider) end
    for i = 1, reservation.is_slotless and 3 or 0 do
      table.insert(scopes, "batched:" .. scopes[i])
    end
    for _, scope in ipairs(scopes) do
      add(totals, KEY.ACTIVE, scope, 1)
    end
    for provider, amount in pairs(reservation.held or {}) do
      add_money(totals, KEY.RESERVED, { provider = provider, tenant = lane.tenant }, amount)
    end
  end

  local function count_call(totals, _, json)
    local paid = true_counts.decode(json, "grant")
    if not paid then return end
    add_money(totals, KEY.IN_FLIGHT, paid, paid.grant.bound)
    if paid.is_left or not paid.job then add_money(totals, KEY.RESERVED, paid, paid.grant.bound) end
  end

  function GROUPS.under_way()
    return {
      keys = { KEY.ACTIVE, KEY.RESERVED, KEY.IN_FLIGHT },
      { hash = KEY.RESERVATIONS, count = count_reservation },
      { hash = KEY.CALLS, count = count_call },
    }
  end

  local function add_waiting(totals, lane, code, jobs)
    add(totals, KEY.BACKLOG .. lane.provider, lane.backlog_name .. " " .. code, jobs)
    add(totals, KEY.TENANT_BACKLOG .. lane.tenant, lane.provider, jobs)
  end

  local function count_lane(totals, name)
    local lane = record.lane(name)
    add_waiting(totals, lane, lanes.code(lane), lanes.size(lane))
    add_waiting(totals, lane, "dependency", call("ZCARD", rq.key("deferred", name)))
  end

  local function count_delayed(totals, entry)
    add_waiting(totals, (lines.parse(entry)), "delayed", 1)
  end

  local function count_aside(totals, entry, place)
    add_waiting(totals, (lines.parse(entry)), place:match("%S*"), 1)
  end

  function GROUPS.waiting()
    local group = {
      keys = {},
      { set = KEY.LANES, count = count_lane },
      { set = KEY.DELAYED, count = count_delayed },
      { hash = KEY.PLACED_JOBS, count = count_aside },
    }
    for _, provider in ipairs(call("SMEMBERS", KEY.PROVIDERS)) do
      table.insert(group.keys, KEY.BACKLOG .. provider)
    end
    return group
  end

  local has_batch = once(function(batch) return call("EXISTS", KEY.TALLY .. batch) == 1 end)

  local function count_open_job(totals, id)
    local found = redis.pcall("HMGET", rq.key("job", id), "lt_pool", "lt_handler", "lt_batch")
    if found[1] and found[2] then add(totals, KEY.POOLED, found[2], 1) end
    if found[3] and has_batch(found[3]) then add(totals, KEY.TALLY .. found[3], "open", 1) end
  end

  function GROUPS.pools_and_batches()
    local group = { keys = { KEY.POOLED }, has_other_fields = true }
    for index, state in ipairs(OPEN) do
      group[index] = { set = record.index(state), count = count_open_job }
    end
    return group
  end

  local function count_size(totals, id, size)
    if id ~= sizes.TOTAL then add(totals, KEY.SIZES, sizes.TOTAL, tonumber(size) or 0) end
  end

  function GROUPS.sizes()
    local fields = { [KEY.SIZES] = sizes.TOTAL }
    return {
      keys = {},
      fields = fields,
      has_other_fields = true,
      { hash = KEY.SIZES, count = count_size },
    }
  end

  -- A repair never lowers what a budget has spent, since it may be the rows that were lost.
  function GROUPS.spent()
    local today, month_key = budget.today(), budget.spent_key("monthly")
    local function count_row(totals, row, amount)
      local provider, tenant = row:match("^cost (%S+) %S* (%S+)")
      local who = provider and { provider = provider, tenant = tenant }
      if who then add_money(totals, budget.spent_key("daily"), who, tonumber(amount) or 0) end
    end
    local function count_day(totals, scope, amount)
      add(totals, month_key, scope, tonumber(amount) or 0)
    end
    local group = { keys = {}, has_other_fields = true, is_least = true }
    group[1] = { hash = KEY.CHARGES .. today, count = count_row }
    for day = 1, tonumber(today:sub(9)) do
      table.insert(group, { hash = string.format("%s-%02d", month_key, day), count = count_day })
    end
    return group
  end
end
