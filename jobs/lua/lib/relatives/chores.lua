-- Work on a job's relatives, which may be too many for one script. Whoever causes it only notes it
-- here. jobs/dependencies does it in bounded steps, in the next claim or sweep.
-- include store/absence

local chores = {}

-- "link": make the job wait for others. "tell": let those that wait for it know how it ended.
-- "cancel": cancel its children. "revive": undo that for one of them, which is wanted again.
-- A chore that is noted again starts again.
function chores.add(kind, id)
  absent[KEY.CHORES] = nil
  call("HSET", KEY.CHORES, kind .. " " .. id, "")
  wake_workers()
end

function chores.exist() return not absent[KEY.CHORES] and look_for(KEY.CHORES) end
