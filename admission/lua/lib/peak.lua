-- Rule: nothing starts if a minute from now through the margin is marked in the peak table.
-- include admission/policy

local peak = {}
do
  local MINUTE_MS = 60000
  local MOST_PEAKS_SKIPPED = 200

  function peak.applies(provider) return policy.of_provider[provider].peak end

  -- The first minute in a range whose bit has this value, or nil.
  local function find(table_, bit, first, last)
    last = math.min(last or math.huge, table_.first + table_.minutes - 1)
    if first > last then return nil end
    local from, to = digits(first - table_.first), digits(last - table_.first)
    local index = call("BITPOS", table_.key, digits(bit), from, to, "BIT")
    return index >= 0 and table_.first + index or nil
  end

  local function next_peak_within_margin(table_, at_ms)
    local last = math.floor((at_ms + table_.margin_ms) / MINUTE_MS)
    return find(table_, 1, math.floor(at_ms / MINUTE_MS), last)
  end

  local function is_covered(table_, at_ms)
    return at_ms >= table_.first * MINUTE_MS
      and at_ms + table_.margin_ms < (table_.first + table_.minutes) * MINUTE_MS
  end

  local table_of = per_run(function(provider)
    local described = policy.of_provider[provider].peak
    if not described then return nil end
    local table_ = {
      key = KEY.PEAK_TABLE .. provider,
      first = described.first,
      minutes = described.minutes,
      margin_ms = described.margin_ms,
      is_for_prices = described.is_for_prices,
    }
    if redis.pcall("STRLEN", table_.key) ~= table_.minutes / 8 then
      table_.problem = "unreadable"
    elseif not is_covered(table_, now_ms) then
      table_.problem = "table_ended"
    end
    return table_
  end)

  -- A provider's dear hours may be known although nobody has asked that jobs wait for them.
  local function table_to_obey(provider)
    local table_ = table_of[provider]
    return table_ and not table_.is_for_prices and table_ or nil
  end

  -- The first moment from `at_ms` at which a job may start; nil if none is in sight.
  function peak.next_opening(provider, at_ms)
    local table_ = table_to_obey(provider)
    if not table_ then return at_ms end
    for _ = 1, MOST_PEAKS_SKIPPED do
      if table_.problem or not is_covered(table_, at_ms) then return nil end
      local start = next_peak_within_margin(table_, at_ms)
      if not start then return at_ms end
      local finish = find(table_, 0, start)
      if not finish then return nil end
      at_ms = finish * MINUTE_MS
    end
  end

  -- Whether any minute from then until now has had the peak price, whatever the margin.
  function peak.was_since(provider, since_ms)
    local table_ = table_of[provider]
    if not table_ or table_.problem then return false end
    local minute = (since_ms - since_ms % MINUTE_MS) / MINUTE_MS
    if table_.asked_from ~= minute then -- Jobs that start together have mostly come together.
      local first, last = math.max(table_.first, minute), math.floor(now_ms / MINUTE_MS)
      table_.asked_from, table_.has_been = minute, find(table_, 1, first, last) ~= nil
    end
    return table_.has_been
  end

  peak.is_now = once(function(provider) return peak.was_since(provider, now_ms) end)

  -- For display: when the price next changes.
  function peak.describe(provider)
    local table_ = table_to_obey(provider)
    if not table_ or table_.problem then return nil end
    local is_now = peak.is_now(provider)
    local change = find(table_, is_now and 0 or 1, math.floor(now_ms / MINUTE_MS))
    return { is_now = is_now, change_ms = change and change * MINUTE_MS }
  end

  function peak.check_table(blockers, provider)
    local table_ = table_of[provider]
    if table_ and table_.problem then
      blockers[#blockers + 1] = {
        code = "no_policy",
        scope = "provider:" .. provider,
        cause = table_.problem,
        needs_person = true,
      }
    end
  end

  local blocker_of = per_run(function(provider)
    local table_ = table_to_obey(provider)
    if not table_ or table_.problem or not next_peak_within_margin(table_, now_ms) then
      return nil
    end
    local opening_ms = peak.next_opening(provider, now_ms)
    return {
      code = "peak",
      scope = "provider:" .. provider,
      cause = peak.is_now(provider) and "peak" or "margin",
      wait_us = opening_ms and opening_ms * 1000 - now_us,
    }
  end)

  function peak.check(blockers, provider)
    if blocker_of[provider] then blockers[#blockers + 1] = blocker_of[provider] end
  end
end
