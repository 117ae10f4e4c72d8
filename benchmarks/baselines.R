# Seconds that mgcv's bam takes for the London PAM, once a line. The rows come on standard input.
# Only bam is timed, not the splitting of the rows, which uses 20 intervals.
suppressPackageStartupMessages({
  library(mgcv)
  library(survival)
})
fires <- read.csv(file("stdin"), stringsAsFactors = TRUE)
cuts <- unique(c(quantile(fires$time[fires$event == 1], 1:19 / 20), max(fires$time)))
pieces <- survSplit(Surv(time, event) ~ ., fires, cut = cuts, episode = "interval")
pieces$end <- cuts[pieces$interval]
for (i in seq_len(as.integer(commandArgs(TRUE)[1]))) {
  seconds <- system.time(bam(
    event ~ s(end) + s(hour) + te(lat, lon, k = 10) + district, poisson(), pieces,
    offset = log(time - tstart), discrete = TRUE, nthreads = parallel::detectCores()
  ))
  cat(seconds[["elapsed"]], "\n")
}
