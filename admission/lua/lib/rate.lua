-- Rule: a provider's launches, tokens and polls each drain a bucket that refills evenly.
-- include admission/policy

-- A debt of tokens is bounded, since one absurd report would otherwise shut a provider for months.
local rate = { LONGEST_DEBT_S = 3600 }
do
  -- Levels are in millionths, so that whole rates stay exact over microseconds.
  local UNIT = 1000000
  local changed = per_run()

  local function write()
    local fields = {}
    for name, bucket in pairs(changed) do
      local level = bucket.level % 1 == 0 and DIGITS[bucket.level]
        or string.format("%.17g", bucket.level)
      add_pair(fields, name, level .. " " .. DIGITS[bucket.at_us])
    end
    call("HSET", KEY.BUCKETS, unpack(fields))
  end

  -- Nil if nothing limits it.
  local function read(kind, provider)
    local name, limits = kind .. " " .. provider, policy.of_provider[provider]
    local per_second, size = limits.qps, limits.burst
    if kind == "tokens" then
      size = limits.tokens_per_minute
      per_second = size and size / 60
    elseif kind == "polls" then
      per_second, size = limits.poll_qps, 1
    end
    if not per_second then return nil end

    local full = size * UNIT
    local level, at_us = (call("HGET", KEY.BUCKETS, name) or ""):match("(%S+) (%S+)")
    level, at_us = tonumber(level) or full, tonumber(at_us) or now_us
    local lowest = -rate.LONGEST_DEBT_S * per_second * UNIT
    level = math.max(level, lowest)
    -- After a failover the clock may step back; never refill an interval twice.
    local latest_us = math.max(now_us, at_us)
    level = math.min(full, level + (latest_us - at_us) * per_second)
    return {
      name = name,
      level = level,
      at_us = latest_us,
      full = full,
      lowest = lowest,
      per_second = per_second,
    }
  end

  local function of_kind(kind)
    return per_run(function(provider) return read(kind, provider) end)
  end
  local BUCKETS = { rate = of_kind("rate"), tokens = of_kind("tokens"), polls = of_kind("polls") }

  -- A job that is bigger than the bucket waits for a full one, and leaves a debt.
  function rate.check(blockers, kind, provider, amount)
    local bucket = BUCKETS[kind][provider]
    if not bucket or amount * UNIT <= bucket.level then return end
    local lacking = math.min(amount * UNIT, bucket.full) - bucket.level
    if lacking > 0 then
      blockers[#blockers + 1] = {
        code = kind,
        scope = "provider:" .. provider,
        limit = bucket.per_second,
        needed = amount,
        is_brief = true,
        wait_us = bucket.at_us - now_us + math.ceil(lacking / bucket.per_second),
      }
    end
  end

  -- A negative amount gives back what an estimate took too much.
  function rate.spend(kind, provider, amount)
    local bucket = amount ~= 0 and BUCKETS[kind][provider]
    if not bucket then return end
    bucket.level = math.max(bucket.lowest, math.min(bucket.full, bucket.level - amount * UNIT))
    changed[bucket.name], at_end.buckets = bucket, write
    if amount < 0 then wake_workers() end
  end

  -- Returns whether there was a debt.
  function rate.forgive_tokens(provider)
    local bucket = BUCKETS.tokens[provider]
    if not bucket or bucket.level >= 0 then return false end
    rate.spend("tokens", provider, (bucket.level - bucket.full) / UNIT)
    return true
  end
end
