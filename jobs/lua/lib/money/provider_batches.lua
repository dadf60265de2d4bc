-- A provider batch: calls that go to their provider together, and are answered in its own time.
--
-- It gathers calls until a worker first takes it. Its hash has provider, model, route, opened_us,
-- by_ms (the soonest of its calls'), its size, bytes and tokens, and `wanted`, the open calls that
-- a job still waits for. The worker whose `fence` it has adds limits, progress, where and until_ms.
-- A reservation lists in `batched` each call that it has put into one, with the name of that one.
-- include store/base

local provider_batches = {}
do
  -- With this pause, a trickle of jobs stays within OpenAI's 2,000 creates an hour.
  local QUIET_MS, LONGEST_GATHERING_MS = 2000, 10000
  local ENVELOPE_BYTES = 128

  function provider_batches.key(name) return KEY.PROVIDER_BATCH .. name end

  function provider_batches.quota_key(provider, model)
    return KEY.PROVIDER_QUOTA .. provider .. " " .. model
  end

  provider_batches.quota = once(function(key) return tonumber(call("GET", key)) end)

  -- The name and the figures of the one that gathers such calls, if it has room for this.
  local function find_room(paid, joins, bytes)
    local name = call("HGET", KEY.GATHERING, joins.group)
    local fields = { "size", "bytes", "tokens", "opened_us", "by_ms", "wanted" }
    local flat, found = name and call("HMGET", provider_batches.key(name), unpack(fields)), {}
    if not (flat and flat[1]) then return nil end
    for i, field in ipairs(fields) do
      found[field] = tonumber(flat[i]) or 0
    end
    local quota = provider_batches.quota(provider_batches.quota_key(paid.provider, paid.model))
    local is_full = found.size >= joins.most_calls
      or found.bytes + bytes > joins.most_bytes
      or found.tokens + joins.tokens > (quota or math.huge)
    if not is_full then return name, found end
    call("ZADD", KEY.PROVIDER_BATCHES, digits(now_ms), name)
  end

  local function open(paid, joins)
    local name = paid.id:sub(1, 16)
    local fields = { provider = paid.provider, model = paid.model, opened_us = digits(now_us) }
    fields.group, fields.route = joins.group, joins.route
    call("HSET", provider_batches.key(name), from_map(fields))
    call("HSET", KEY.GATHERING, joins.group, name)
    return name, { size = 0, bytes = 0, tokens = 0, wanted = 0, opened_us = now_us }
  end

  -- `joins` has group, route, body, tokens, by_in_ms, margin_ms, most_calls and most_bytes.
  -- Returns the name of the one that the call is now in.
  function provider_batches.join(paid, joins)
    local bytes = #joins.body + ENVELOPE_BYTES
    local name, found = find_room(paid, joins, bytes)
    if not name then
      name, found = open(paid, joins)
    end
    local by_ms, changes = math.min(found.by_ms or math.huge, now_ms + joins.by_in_ms), {}
    add_pair(changes, "size", found.size + 1)
    add_pair(changes, "wanted", found.wanted + 1)
    add_pair(changes, "bytes", found.bytes + bytes)
    add_pair(changes, "tokens", found.tokens + joins.tokens)
    add_pair(changes, "by_ms", by_ms)
    add_pair(changes, "until_ms", by_ms - joins.margin_ms)
    call("HSET", provider_batches.key(name), unpack(changes))
    call("SADD", KEY.BATCHED_CALLS .. name, paid.id)
    call("RPUSH", KEY.UNSENT_CALLS .. name, paid.id .. " " .. joins.body)
    -- Gathering must leave most of a short margin.
    local longest_ms = math.min(LONGEST_GATHERING_MS, joins.margin_ms / 4)
    local due_ms = math.min(now_ms + QUIET_MS, found.opened_us / 1000 + longest_ms)
    call("ZADD", KEY.PROVIDER_BATCHES, digits(due_ms), name)
    return name
  end

  -- One that no job waits for is canceled, so that the provider stops billing.
  function provider_batches.want_less(name)
    local key = provider_batches.key(name)
    if call("EXISTS", key) == 0 or call("HINCRBY", key, "wanted", -1) > 0 then return end
    if call("HEXISTS", key, "fence") == 1 then return end
    call("ZADD", KEY.PROVIDER_BATCHES, "XX", digits(now_ms), name)
  end

  -- As blockers: those that a job waits for.
  function provider_batches.describe(reservation)
    local blockers, is_told = {}, {}
    for id, name in pairs(reservation.batched or {}) do
      if reservation.calls[id] and not is_told[name] then
        local found = call("HMGET", provider_batches.key(name), "provider", "where", "until_ms")
        is_told[name], blockers[#blockers + 1] =
          true, {
            code = "provider_batch",
            scope = found[1] and "provider:" .. found[1] or nil,
            where = found[2] or nil,
            wait_us = found[3] and math.max(0, found[3] * 1000 - now_us) or nil,
          }
      end
    end
    return blockers
  end
end
