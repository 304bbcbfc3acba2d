# The roles of the head and the workers, for CloudFormation. Make them once for each account:
#
#   aws cloudformation deploy --template-file roles.yaml --stack-name orch \
#     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=my-bucket
#
# The role that Ray would make is for the head alone, and may not give a role to a worker.
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles for the nodes of an orch cluster
Parameters:
  Bucket:
    Type: String
    MinLength: 1
    Description: The bucket of your data and runs. A * in its name matches any characters.

Resources:
  Storage:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: orch-worker
      Roles: [{Ref: WorkerRole}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}
      ManagedPolicyArns:  # the autoscaler starts and ends the workers
        - {Fn::Sub: "arn:${AWS::Partition}:iam::aws:policy/AmazonEC2FullAccess"}
      Policies:
        - PolicyName: start-workers
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
              - Effect: Allow  # to look up the image that cluster.yaml names
                Action: ssm:GetParameters
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/*"}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: orch-head
      Roles: [{Ref: HeadRole}]
