-- Counters in hashes, read once and written once however many jobs a script handles.
-- include store/base

local counts = {}
do
  local stored, changes, is_whole, sums_kept_ms = per_run(), per_run(), per_run(), per_run()

  local function is_gone(key, count) return count == 0 or (count < 0 and not sums_kept_ms[key]) end

  -- These two return whether a field may be new.
  local function write_each(key, names, fields)
    local may_be_new = false
    for i = 1, #names do
      local field = names[i]
      local count = call("HINCRBY", key, field, DIGITS[fields[field]])
      if is_gone(key, count) then call("HDEL", key, field) end
      may_be_new = may_be_new or count == fields[field]
    end
    return may_be_new
  end

  local function write_together(key, names, fields)
    local may_be_new, kept, before = false, {}, call("HMGET", key, unpack(names))
    for i = 1, #names do
      local count = (before[i] and tonumber(before[i]) or 0) + fields[names[i]]
      if is_gone(key, count) then
        call("HDEL", key, names[i])
      else
        add_pair(kept, names[i], count)
      end
      may_be_new = may_be_new or not before[i]
    end
    if kept[1] then call("HSET", key, unpack(kept)) end
    return may_be_new
  end

  local function write()
    for key, fields in pairs(changes) do
      local names, known = {}, stored[key]
      changes[key], is_whole[key] = nil, nil
      for field, change in pairs(fields) do
        if change ~= 0 then names[#names + 1] = field end
        if known and known[field] then known[field] = known[field] + change end
      end
      -- Two commands serve any number of fields, as long as Lua can pass them.
      local write_fields = #names > 2 and #names < 1000 and write_together or write_each
      if write_fields(key, names, fields) and sums_kept_ms[key] then
        call("PEXPIRE", key, DIGITS[sums_kept_ms[key]], "NX")
      end
    end
  end

  local function begin(tables, key)
    tables[key] = {}
    return tables[key]
  end

  function counts.get(key, field)
    local known, changed = stored[key] or begin(stored, key), changes[key]
    local count = known[field]
    if not count then
      count = tonumber(call("HGET", key, field)) or 0
      known[field] = count
    end
    return count + (changed and changed[field] or 0)
  end

  function counts.add(key, field, change)
    local fields = changes[key]
    if not fields then
      fields, at_end.counts = begin(changes, key), write
    end
    fields[field] = (fields[field] or 0) + change
  end

  -- Makes the fields of a hash sums. Unlike a counter, a sum may fall below zero. Its hash expires
  -- `kept_ms` after it was begun.
  function counts.keep_sums(key, kept_ms) sums_kept_ms[key] = kept_ms end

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
