-- Workers that have room, so that new work wakes one of them and not the whole fleet.
--
-- Workers of one kind can run the same jobs. One that fills its slots wakes the next of its kind,
-- and as a rule only one sets an alarm for a given moment. This only saves time: each looks twice a second.
-- include store/absence

local idle = {}
do
  -- Alarms this close together are for the same moment.
  local SLACK_US = 1000
  -- A token that is taken late is lost, so a few workers watch for the next.
  local ALARMS_FOR_A_TOKEN = 3

  local function count_alarms_by(at_us, worker, kind)
    local count = 0
    for other, entry in pairs(to_map(call("HGETALL", KEY.IDLE))) do
      local other_kind, alarm_us = entry:match("^(%S+) (%d+)$")
      alarm_us = other ~= worker and other_kind == kind and tonumber(alarm_us) or 0
      if alarm_us > now_us and alarm_us <= at_us + SLACK_US then count = count + 1 end
    end
    return count
  end

  -- Returns whether others will look within `wait_us`, so that this worker need not.
  function idle.join(worker, kind, wait_us, is_for_token)
    local enough = is_for_token and ALARMS_FOR_A_TOKEN or 1
    local is_covered = (wait_us or 0) > 0
      and count_alarms_by(now_us + wait_us, worker, kind) >= enough
    local alarm_us = wait_us and not is_covered and digits(now_us + wait_us) or "0"
    absent[KEY.IDLE] = nil
    call("HSET", KEY.IDLE, worker, kind .. " " .. alarm_us)
    return is_covered or nil
  end

  -- Returns whether the worker was idle.
  function idle.forget(worker) return call("HDEL", KEY.IDLE, worker) == 1 end

  -- There may be more work than it had room for, and it may have had the only alarm.
  function idle.leave(worker, kind)
    if absent[KEY.IDLE] then return end
    idle.forget(worker)
    if not at_end.wake then at_end.next_of_kind = function() wake_one_of(kind) end end
  end
end
