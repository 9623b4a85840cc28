package ctxcert

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "ctxcert.invalid/client/ctxcertpb"
)

const (
	// Two clocks never agree exactly.
	aheadTolerance = 5 * time.Second
	outdatedCauses = "The aggregator may be away or need an upgrade, as may the agent, or a clock may be wrong."
)

// checkedStatement returns the verified statement that lists the record, or nil if the answer has none.
func checkedStatement(record *pb.Record, answer *pb.Answer, keys keyring) (*pb.Statement, error) {
	if answer.Statement == nil {
		return nil, nil
	}
	payload, err := keys.open(answer.Statement, statementType)
	if err != nil {
		return nil, fmt.Errorf("the statement beside it is not sound: %w", err)
	}
	statement := &pb.Statement{}
	if proto.Unmarshal(payload, statement) != nil {
		return nil, errors.New("the statement beside it cannot be read")
	}
	if statement.Node != record.Node {
		return nil, errors.New("the statement beside it is about another node")
	}
	if !slices.Contains(statement.Sequences, record.Sequence) {
		return nil, errors.New("the statement beside it does not list it as current")
	}
	return statement, nil
}

// ageOf returns a statement's age. It is nil without a statement, or with one that is dated in the future.
func ageOf(statement *pb.Statement, now time.Time) *time.Duration {
	if statement.GetStatedAt() == nil {
		return nil
	}
	age := now.Sub(statement.StatedAt.AsTime())
	if age < -aheadTolerance {
		return nil
	}
	age = max(age, 0)
	return &age
}

// whyOutdated says why a record is not known to have been current within the last maxAge. It is empty if it is.
func whyOutdated(sequence uint32, statement *pb.Statement, maxAge time.Duration, now time.Time) string {
	if statement.GetStatedAt() == nil {
		return fmt.Sprintf("No statement says that certificate %d is current. %s", sequence, outdatedCauses)
	}
	age := ageOf(statement, now)
	if age == nil {
		return fmt.Sprintf("The statement on certificate %d is dated in the future. This clock or the aggregator's is wrong.", sequence)
	}
	if *age > maxAge {
		return fmt.Sprintf("Certificate %d was last stated to be current %.0f s ago, which is too long. %s", sequence, age.Seconds(), outdatedCauses)
	}
	return ""
}
