package sim

// condemnedAfter is the number of crashes after which a pod takes a job to be their cause.
const condemnedAfter = 3

// crashLog follows package crashlog, and also knows which crashes were mere chance.
type crashLog struct {
	watched           string
	crashes, byChance map[string]int
}

func newCrashLog() crashLog { return crashLog{crashes: map[string]int{}, byChance: map[string]int{}} }

func (c *crashLog) blameWatched() {
	if c.watched != "" {
		c.crashes[c.watched]++
	}
}

// jobName is the name under which the pod of the simulation's keeper knows a job.
func jobName(job string) string { return "1.0 " + job }

func (c *crashLog) condemned(job string) bool { return c.crashes[jobName(job)] >= condemnedAfter }

// unlucky reports whether chance alone has struck a job often enough to condemn it.
func (c *crashLog) unlucky(job string) bool { return c.byChance[jobName(job)] >= condemnedAfter }

func (l *link) Crashes(name string) int { return l.w.crashLog.crashes[name] }

func (l *link) SetCrashes(name string, crashes int) {
	if !l.server.dead {
		if l.w.crashLog.crashes[name] = crashes; l.byChance {
			l.w.crashLog.byChance[name] = crashes
		}
	}
}

func (l *link) Watch(name string, run func()) {
	if l.w.crashLog.watched = name; l.doomed && !l.closed {
		l.crash()
	}
	run()
	l.w.crashLog.watched = ""
}
