# R's side of mixed.py, on the table from standard input: lmer's time, or glmer's estimates by run.
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
formula <- as.formula(arguments[2])
rows <- read.csv(file("stdin"))
spreads <- function(fit) sort(sqrt(unname(unlist(VarCorr(fit)))))
if (arguments[1] == "lmer") {
  used <- system.time(fit <- lmer(formula, rows, REML = FALSE))
  peak <- grep("VmHWM", readLines("/proc/self/status"), value = TRUE)
  found <- list(
    cpu_seconds = used[["user.self"]] + used[["sys.self"]],
    peak_gb = as.numeric(gsub("\\D", "", peak)) * 1024 / 1e9,
    slope = fixef(fit)[[2]], sd = max(spreads(fit)), marginal_llf = as.numeric(logLik(fit))
  )
} else {
  found <- unname(lapply(split(rows, rows$run), function(own) {
    fit <- suppressMessages(glmer(formula, own, binomial, nAGQ = as.integer(arguments[3])))
    list(slope = fixef(fit)[[2]], sd = spreads(fit))
  }))
}
cat(jsonlite::toJSON(found, auto_unbox = TRUE, digits = I(12)))
