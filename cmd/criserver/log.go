package main

import (
	"fmt"
	"os"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/config"
)

func configureLog(settings *config.Config) error {
	if err := setLogLevel(settings); err != nil {
		return err
	}
	if settings.LogFormat == config.JSON {
		logrus.SetFormatter(&logrus.JSONFormatter{TimestampFormat: time.RFC3339Nano})
	} else {
		logrus.SetFormatter(&logrus.TextFormatter{TimestampFormat: time.RFC3339Nano, FullTimestamp: true})
	}
	for _, warning := range settings.Warnings {
		logrus.Warn(warning)
	}
	return nil
}

func setLogLevel(settings *config.Config) error {
	level, err := logrus.ParseLevel(settings.LogLevel)
	if err == nil {
		logrus.SetLevel(level)
	}
	return err
}

// reportFatal prints the error that ends the process: as a plain line, unless the log format is JSON.
func reportFatal(err error) {
	if _, isJSON := logrus.StandardLogger().Formatter.(*logrus.JSONFormatter); isJSON {
		logrus.StandardLogger().Log(logrus.FatalLevel, err)
		return
	}
	fmt.Fprintln(os.Stderr, "criserver:", err)
}
