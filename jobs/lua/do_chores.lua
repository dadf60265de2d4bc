#!lua flags=allow-oom
-- Do some of the work on jobs' relatives, for a caller that wants to see it done.
-- Reply  whether any is left
-- include jobs/relatives/dependencies

return reply(dependencies.work)
