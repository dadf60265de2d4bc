-- Counters in hashes, read once and written once however many jobs a script handles.
-- include store/base

local counts = {}
do
  local stored, changes, is_whole, sums_kept_ms = {}, {}, {}, {}

  local function begin(tables, key)
    tables[key] = {}
    return tables[key]
  end

  local function write()
    for key, fields in pairs(changes) do
      local kept_ms, may_be_new = sums_kept_ms[key], false
      for field, change in pairs(fields) do
        local count = change ~= 0 and call("HINCRBY", key, field, digits(change))
        if count and (count == 0 or (count < 0 and not kept_ms)) then call("HDEL", key, field) end
        may_be_new = may_be_new or count == change
      end
      if kept_ms and may_be_new then call("PEXPIRE", key, digits(kept_ms), "NX") end
    end
  end

  function counts.get(key, field)
    local known, changed = stored[key] or begin(stored, key), changes[key]
    if not known[field] then known[field] = tonumber(call("HGET", key, field)) or 0 end
    return known[field] + (changed and changed[field] or 0)
  end

  function counts.add(key, field, change)
    local fields = changes[key]
    if not fields then
      fields, at_end.counts = begin(changes, key), write
    end
    fields[field] = (fields[field] or 0) + change
  end

  -- Unlike a counter, a sum may fall below zero. Its hash expires `kept_ms` after it was begun.
  function counts.add_to_sum(key, field, change, kept_ms)
    sums_kept_ms[key] = kept_ms
    counts.add(key, field, change)
  end

  -- Every counter above zero. Only for hashes that stay small.
  function counts.all(key)
    local known, all = stored[key] or begin(stored, key), {}
    if not is_whole[key] then
      for field, count in pairs(to_map(call("HGETALL", key))) do
        known[field] = tonumber(count)
      end
      is_whole[key] = true
    end
    for field in pairs(changes[key] or {}) do
      known[field] = known[field] or 0
    end
    for field in pairs(known) do
      local count = counts.get(key, field)
      if count > 0 then all[field] = count end
    end
    return all
  end
end
