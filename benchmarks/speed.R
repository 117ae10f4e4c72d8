# R's side of speed.py: one case on the table from standard input.
suppressMessages({ library(mgcv); library(survival) })
arguments <- commandArgs(TRUE)
case <- arguments[1]
rows <- read.csv(file("stdin"), stringsAsFactors = TRUE)
x <- paste0("x", 0:9)
error <- function(found) sqrt(mean((found[x] - seq(-0.5, 0.5, length.out = 10))^2))
if (case == "ordinal") { library(ordinal); rows$y <- factor(rows$y, ordered = TRUE) }
if (case == "ratings") suppressMessages(library(lme4))
if (case == "electricity") suppressMessages(library(forecast))
series <- if (case == "electricity") split(rows$kwh, rows$client) else list(rows)

one_step <- function(fit, y) {
  errors <- tail(residuals(Arima(ts(y, frequency = 24), model = fit), type = "response"), 24)
  mean(dnorm(errors, sd = sqrt(fit$sigma2), log = TRUE))
}
work <- switch(case,
  london = function() gam(time ~ s(hour) + te(lat, lon, k = 10) + district,
                          family = cox.ph(), weights = event, data = rows, method = "REML"),
  ordinal = function() clm(reformulate(x, "y"), data = rows),
  cox = function() coxph(reformulate(x, "Surv(time, event)"), data = rows),
  covid = function() bam(new_confirmed ~ s(day) + s(log(population)) + s(temperature) + s(humidity) +
                           te(latitude, longitude, k = 10), family = poisson(), data = rows,
                         discrete = TRUE, nthreads = parallel::detectCores()),
  ratings = function() lmer(y ~ service + (1 | s) + (1 | d), rows, REML = FALSE),
  electricity = function() lapply(series, function(y) auto.arima(ts(y[1:240], frequency = 24)))
)
clock <- if (identical(arguments[3], "cpu")) c("user.self", "sys.self") else "elapsed"
seconds <- c()
for (turn in seq_len(if (case == "electricity") 1 else as.integer(arguments[2]))) {
  seconds <- c(seconds, sum(system.time(fit <- work())[clock]) / length(series))
}
peak <- grep("VmHWM", readLines("/proc/self/status"), value = TRUE)
accuracy <- switch(case,
  london = concordance(Surv(time, event) ~ fit$linear.predictors, rows, reverse = TRUE)$concordance,
  covid = mean(dpois(rows$new_confirmed, fitted(fit), log = TRUE)),
  ratings = fixef(fit)[["service"]],
  electricity = mean(mapply(one_step, fit, series)),
  error(coef(fit))
)
cat(jsonlite::toJSON(list(seconds = median(seconds), peak_gb = as.numeric(gsub("\\D", "", peak)) * 1024 / 1e9,
                          accuracy = accuracy), auto_unbox = TRUE, digits = 8))
