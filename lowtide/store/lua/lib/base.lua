-- What every script starts from.
-- ARGV  the request as JSON, the time in microseconds (tests only), RQ's key prefix, raw values
--
-- Redis keeps a script's libraries between runs; see store/script.py. So whatever a library learns
-- from Redis, the request or the clock must be in a `per_run` table, or be set again `at_start`.
--
-- Scripts work out their own keys, since a claim cannot know them beforehand. That rules out
-- Redis Cluster.

local call = redis.call
-- A global is slow to reach in a function of Redis's.
local ipairs, next, pairs, tonumber, type, unpack = ipairs, next, pairs, tonumber, type, unpack
local cjson, math = cjson, math

local FORMAT = 3
local ARGV, request, now_us, now_ms, stored_format

local per_run, at_start, cached, begin_run
do
  local MOST_CACHED = 5000
  local tables, preparations, caches, cached_count = {}, {}, {}, 0

  -- Asked for a key that it lacks, such a table works the value out and keeps it.
  local function self_filling(compute)
    local function fill(answers, key)
      local answer = compute(key) or false
      answers[key] = answer
      return answer
    end
    return setmetatable({}, { __index = fill })
  end

  -- A table that is empty at the start of each run. With `compute`, it fills itself.
  function per_run(compute)
    tables[#tables + 1] = compute and self_filling(compute) or {}
    return tables[#tables]
  end

  -- They run in the order in which they were given.
  function at_start(prepare) preparations[#preparations + 1] = prepare end

  -- A table that fills itself, for a `compute` that reads nothing but its argument. Its values
  -- outlast the run, so nobody may change them.
  function cached(compute)
    caches[#caches + 1] = self_filling(function(key)
      cached_count = cached_count + 1
      return compute(key)
    end)
    return caches[#caches]
  end

  local function empty(all)
    for i = 1, #all do
      local each = all[i]
      for key in next, each do
        each[key] = nil
      end
    end
  end

  -- Returns an error if the script must not run.
  function begin_run(arguments)
    ARGV, request, now_us = arguments, cjson.decode(arguments[1]), tonumber(arguments[2])
    if not now_us then
      local clock = call("TIME")
      now_us = clock[1] * 1000000 + clock[2]
    end
    now_ms = math.floor(now_us / 1000)

    -- A Redis without a number is empty. While a migration is under way, only its own scripts run.
    local format, migration = unpack(call("MGET", KEY.FORMAT, KEY.MIGRATION))
    stored_format = tonumber(format or nil)
    if (stored_format or FORMAT) ~= FORMAT or migration ~= (request.migration or false) then
      return redis.error_reply(string.format("LOWTIDE_FORMAT %d", stored_format or FORMAT))
    end

    empty(tables)
    if cached_count > MOST_CACHED then
      cached_count = 0
      empty(caches)
    end
    for i = 1, #preparations do
      preparations[i]()
    end
  end
end

local function to_map(flat)
  local map = {}
  for i = 1, #flat, 2 do
    map[flat[i]] = flat[i + 1]
  end
  return map
end

-- Fields and their values, as the arguments of a command.
local function from_map(map)
  local flat = {}
  for field, value in pairs(map) do
    flat[#flat + 1] = field
    flat[#flat + 1] = value
  end
  return unpack(flat)
end

-- Remembers a function's answers for the rest of this run, in which nobody else can write.
local function once(compute)
  local answers = per_run()
  local function recall(name)
    local answer = answers[name]
    if answer == nil then
      answer = compute(name) or false
      answers[name] = answer
    end
    return answer
  end
  return recall, answers
end

-- Lua prints only 14 digits of a number, and a time in microseconds has 16. Printing one is also
-- slower than most commands, so a number that is passed for every job goes through here.
local DIGITS
do
  -- "%d" is three times as fast, but a 32-bit Redis cuts it short.
  local MOST_EXACT = string.format("%d", 2 ^ 53) == "9007199254740992" and 2 ^ 53 or 2 ^ 31
  DIGITS = per_run(function(number)
    number = tonumber(number)
    local is_exact = number % 1 == 0 and -MOST_EXACT < number and number < MOST_EXACT
    return string.format(is_exact and "%d" or "%.0f", number)
  end)
end

local function digits(number) return DIGITS[number] end

local function as_argument(value)
  return type(value) == "number" and value % 1 == 0 and DIGITS[value] or value
end

-- Adds a field and its value to a command's arguments.
local function add_pair(arguments, field, value)
  local count = #arguments
  arguments[count + 1] = field
  arguments[count + 2] = as_argument(value)
end

-- The members of a sorted set whose time has come.
local function due(key, most)
  return call("ZRANGE", key, "-inf", digits(now_ms), "BYSCORE", "LIMIT", "0", digits(most))
end

-- Writes that are put off until the body has run, by any name. They run in no particular order, and
-- may put off others.
local at_end = per_run()

local function wake_everyone() redis.pcall("PUBLISH", KEY.WAKE, "") end

-- Wakes one idle worker of this kind, or else one of each kind. See waiting/idle.lua.
local function wake_one_of(only_kind)
  local waiting, is_woken = call("HGETALL", KEY.IDLE), {}
  for i = 1, #waiting, 2 do
    local worker, kind = waiting[i], waiting[i + 1]:match("^%S*")
    if not is_woken[kind] and kind == (only_kind or kind) then
      call("HDEL", KEY.IDLE, worker)
      is_woken[kind] = redis.pcall("PUBLISH", KEY.WAKE .. ":" .. worker, "") ~= 0
    end
  end
end

local function wake_workers(is_for_all)
  at_end.wake = is_for_all and wake_everyone or at_end.wake or wake_one_of
end

-- A failed command does not say where it was called, and after the body has unwound nobody knows.
local function with_line(problem)
  if type(problem) == "table" then
    problem.err = problem.err .. " " .. select(2, pcall(error, "", 4))
  end
  return problem
end

-- Runs a script's body, then the writes that it put off. Redis never rolls a script back, so
-- each of those happens even if the body or another of them fails.
local function reply(body)
  local ok, answer, raw = xpcall(body, with_line)
  local name, write = next(at_end)
  while name do
    at_end[name] = nil
    local is_written, problem = xpcall(write, with_line)
    if ok and not is_written then
      ok, answer = false, problem
    end
    name, write = next(at_end)
  end
  if not ok then error(answer, 0) end
  if not raw then return cjson.encode(answer) end
  table.insert(raw, 1, cjson.encode(answer))
  return raw
end
