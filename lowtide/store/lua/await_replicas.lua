#!lua flags=allow-oom
-- Does nothing, but counts as done only once the replicas have all that came before it.
-- replica awaited
-- include store/base

return reply(function() return true end)
