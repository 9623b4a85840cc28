// Example asks what context a server may advertise for a model:
//
//	go run ./example -digest "$(sha256sum model.gguf | cut -d' ' -f1)"
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"

	ctxcert "ctxcert.invalid/client"
)

func main() {
	var config ctxcert.Config
	var question ctxcert.Question
	flag.StringVar(&question.ModelDigest, "digest", "", "the SHA-256 of the weights")
	flag.StringVar(&question.Backend, "backend", "modeld", "the kind of server")
	flag.StringVar(&question.LatencyTier, "profile", "", "the latency tier, where there are several")
	flag.IntVar(&question.Users, "users", 1, "the number of people to be served at once")
	flag.StringVar(&config.Socket, "socket", "", "the agent's socket")
	flag.StringVar(&config.Identity, "identity", "", "a login's folder, to ask the aggregator instead")
	flag.StringVar(&config.Node, "node", "", "the host")
	flag.StringVar(&config.Keys, "keys", "", "the signing keys to trust")
	flag.StringVar(&config.Memory, "memory", "", "a file for the sequence numbers seen")
	flag.DurationVar(&config.MaxAge, "max-age", 0, "the oldest statement to accept, such as 120s")
	flag.Parse()

	client, err := ctxcert.New(config)
	if err != nil {
		log.Fatal(err)
	}
	advice := client.Context(context.Background(), question)
	fmt.Printf("%d %s: %s\n", advice.Tokens, advice.State, advice.Reason)
	if advice.Tokens == 0 {
		os.Exit(1)
	}
	fmt.Printf("first output in %d ms warm, %d ms cold\n", advice.Warm.FirstOutput.Milliseconds(), advice.Cold.FirstOutput.Milliseconds())
	fmt.Printf("%d tokens are left for the prompt\n", advice.Tokens-int(advice.Scope.OutputTokens))
	if advice.Age != nil {
		fmt.Printf("stated to be current %.0f s ago\n", advice.Age.Seconds())
	}
}
