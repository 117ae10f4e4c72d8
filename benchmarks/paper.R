# A Gaussian GAM's effects on the Covid table from standard input, at every 250th row.
suppressMessages(library(mgcv))
rows <- read.csv(file("stdin"))
fit <- bam(y ~ s(day, k = 20) + s(log(population)) + s(temperature) + s(humidity) +
             te(latitude, longitude, k = 10), data = rows, discrete = TRUE)
effects <- predict(fit, rows[seq(1, nrow(rows), 250), ], type = "terms", discrete = FALSE)
cat(jsonlite::toJSON(as.data.frame(effects), digits = 8))
